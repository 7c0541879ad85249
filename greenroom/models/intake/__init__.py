"""Intake: whatever people push, seen as one config and plain safetensors files."""
