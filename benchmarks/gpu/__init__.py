"""What scripts/gpu runs: checks of a device against the CPU, and timings, on generated models."""
