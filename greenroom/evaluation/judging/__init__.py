"""Judging replies. Only the judges' own process imports `classifiers.py` and `fluency.py`, which need torch."""
