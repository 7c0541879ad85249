"""The store: where artifacts are kept."""
