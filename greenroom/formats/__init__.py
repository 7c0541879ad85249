"""What people type and read: text, YAML, conversations, URLs, units, charts, profiles, and the base of our models."""
