"""What the flows do: preflight, a submission's lifecycle, and triggers on new commits."""
