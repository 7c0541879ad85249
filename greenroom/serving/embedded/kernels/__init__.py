"""Linear layers whose weights stay as small as they are stored."""
