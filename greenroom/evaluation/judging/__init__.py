"""Judging replies. Only the child process that `child.py` starts imports `models/`, which needs torch."""
