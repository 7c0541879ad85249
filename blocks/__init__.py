"""Prefect blocks: settings and credentials, each building one library object."""
