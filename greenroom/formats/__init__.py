"""What people type and read: text, YAML, conversations, URLs, units, profiles, and the base of our models."""
