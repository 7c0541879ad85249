"""What the flows share: how a stage is retried, timed and logged, and what a run tells Prefect."""
