"""Packaging: from a source to a stored artifact."""
