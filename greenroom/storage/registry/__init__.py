"""The registry: the one owner of submissions, their statuses, and claims on commits."""
