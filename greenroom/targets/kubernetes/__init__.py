"""The target as Kubernetes Jobs and KServe InferenceServices."""
