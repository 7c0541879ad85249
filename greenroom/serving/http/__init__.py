"""A service's routes."""
