"""One module for each verb. Its `command` returns the exit status, or None for 0."""
