"""Which Prefect server a command uses, and running our own where the user has none."""
