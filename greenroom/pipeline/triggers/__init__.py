"""New commits: the watches that look for them, and the queue that gives each one submission."""
