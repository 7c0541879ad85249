"""The life of a submission: its runs, its service, its statuses, and putting them right."""
