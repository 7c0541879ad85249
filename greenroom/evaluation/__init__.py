"""Measuring a service (stress, profile, score) and deciding on it (gates, verdict)."""
