"""Submissions, their logs, the platform's values, watches and commits."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "submissions",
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
    op.create_table(
        "log_lines",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("submission_id", sa.Text, sa.ForeignKey("submissions.id"), nullable=False, index=True),
        sa.Column("time", sa.Text, nullable=False),
        sa.Column("level", sa.Text, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
    )
    op.create_table(
        "platform",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.JSON, nullable=False),
    )
    op.create_table(
        "watches",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("watch", sa.JSON, nullable=False),
    )
    op.create_table(
        "commits",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("repo", sa.Text, nullable=False),
        sa.Column("revision", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False, index=True),
        sa.Column("submission_id", sa.Text, sa.ForeignKey("submissions.id"), index=True),
        sa.Column("details", sa.JSON, nullable=False),
        sa.UniqueConstraint("repo", "revision"),
    )
