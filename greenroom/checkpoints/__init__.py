"""A model's files: safetensors, config.json, the families that we know, and the chat template."""
