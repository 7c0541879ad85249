"""Generated models, stand-ins and servers that tests share."""
