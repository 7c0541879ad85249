"""The doctor: checks each configured part of the platform, and says how to fix what fails."""
