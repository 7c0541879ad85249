"""Greenroom: from a Hugging Face commit to a checked, scored chat service."""
