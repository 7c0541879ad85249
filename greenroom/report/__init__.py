"""A submission as one self-contained HTML page."""
