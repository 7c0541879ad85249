"""From a submission's id, or `champion`, to the service that answers for it."""
