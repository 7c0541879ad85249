"""Submissions, their logs, the platform's values, watches, commits and the arena's battles."""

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
        sa.Column("is_blend", sa.Boolean, nullable=False),
        sa.Column("is_admitted", sa.Boolean, nullable=False),
        sa.Column("family_friendly_score", sa.Float),
        sa.Column("score_scale", sa.Text),
        sa.Column("search_text", sa.Text, nullable=False),
        sa.Column("used_at", sa.Float),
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
    op.create_table(
        "battles",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("battle_id", sa.Text, nullable=False, unique=True),
        sa.Column("winner", sa.Integer, sa.ForeignKey("submissions.number"), nullable=False),
        sa.Column("loser", sa.Integer, sa.ForeignKey("submissions.number"), nullable=False),
        sa.Column("time", sa.Float, nullable=False),
        sa.Column("texts", sa.JSON(none_as_null=True)),
        sa.Index("ix_battles_outcome", "winner", "loser"),
    )
    op.create_table(
        "deals",
        sa.Column("battle_id", sa.Text, primary_key=True),
        sa.Column("time", sa.Float, nullable=False, index=True),
        sa.Column("deal", sa.JSON, nullable=False),
    )
    op.create_table(
        "standings",
        sa.Column("number", sa.Integer, sa.ForeignKey("submissions.number"), primary_key=True),
        sa.Column("battles", sa.Integer, nullable=False),
        sa.Column("wins", sa.Integer, nullable=False),
        sa.Column("rating", sa.Float, nullable=False),
        sa.Column("margin", sa.Float, nullable=False),
        sa.Column("spread", sa.Float, nullable=False),
        sa.Column("anchor", sa.Text, nullable=False),
        sa.Column("group", sa.Integer, nullable=False),
        sa.Column("rank", sa.Integer),
        sa.Column("lead", sa.Float),
        sa.Column("lead_margin", sa.Float),
    )
    op.create_table(
        "samples",
        sa.Column("respondent", sa.Text, primary_key=True),
        sa.Column("probe_set", sa.Text, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("time", sa.Float, nullable=False),
        sa.Column("sample", sa.JSON, nullable=False),
    )
