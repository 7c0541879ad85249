"""Conversations in the shape of the `/chat` route, and the files that hold them."""
