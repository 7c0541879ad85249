"""The arena: battles between submissions, the ratings that follow from them, and what those decide."""
