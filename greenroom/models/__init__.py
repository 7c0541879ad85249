"""A model from the Hub or a folder: fetching its files, and making them into plain weights."""
