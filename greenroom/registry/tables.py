"""The schema as it is today. Changing it takes a migration, and a new SCHEMA_VERSION."""

import sqlalchemy as sa

SCHEMA_VERSION = "0001"

metadata = sa.MetaData()

# `record` is the truth. The columns beside it repeat what is searched for, or must be unique.
submissions = sa.Table(
    "submissions",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("slug", sa.Text, nullable=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("service_name", sa.Text, nullable=False, unique=True),
    sa.Column("flow_run_id", sa.Text, unique=True),
    sa.Column("status", sa.Text, nullable=False, index=True),
    sa.Column("is_busy", sa.Boolean, nullable=False, index=True),
    sa.Column("weights_key", sa.Text, index=True),
    sa.Column("record", sa.JSON, nullable=False),
    sa.UniqueConstraint("slug", "version"),
)

log_lines = sa.Table(
    "log_lines",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("submission_id", sa.Text, sa.ForeignKey("submissions.id"), nullable=False, index=True),
    sa.Column("time", sa.Text, nullable=False),
    sa.Column("level", sa.Text, nullable=False),
    sa.Column("message", sa.Text, nullable=False),
)

# Single values by name: the settings last seen, and whether automatic changes are paused.
platform = sa.Table(
    "platform",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.JSON, nullable=False),
)

watches = sa.Table(
    "watches",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("watch", sa.JSON, nullable=False),
)

commits = sa.Table(
    "commits",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("repo", sa.Text, nullable=False),
    sa.Column("revision", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False, index=True),
    sa.Column("submission_id", sa.Text, sa.ForeignKey("submissions.id"), index=True),
    sa.Column("details", sa.JSON, nullable=False),
    sa.UniqueConstraint("repo", "revision"),
)
