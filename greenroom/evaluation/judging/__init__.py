"""Judging replies. Only the child process that `child.py` starts imports the modules that need torch."""
