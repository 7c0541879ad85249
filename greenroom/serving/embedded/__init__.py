"""Our own engine: continuous batching over transformers' model code."""
