"""A service: an engine, the chat front before it, and their HTTP routes."""
