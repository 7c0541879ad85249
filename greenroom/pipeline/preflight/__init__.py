"""Preflight: all that config, tokenizer and safetensors headers can tell, before any weight moves."""
