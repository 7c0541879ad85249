"""The judges that run from their weights, in the child process."""
