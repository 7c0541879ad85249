"""An engine and a reward model that other servers run."""
