"""Targets: where jobs and services run."""
