"""The few fields of every record that a list shows, read without building the rest."""

from collections.abc import Iterator
from datetime import datetime

import sqlalchemy as sa
from pydantic import AliasPath, Field

from greenroom.registry import tables
from greenroom.registry.registry import Registry
from greenroom.schema import Value

_rows = tables.submissions.c


class Listed(Value):
    submission_id: str
    status: str = Field(validation_alias=AliasPath("history", -1, "status"))
    timestamp: datetime = Field(validation_alias=AliasPath("history", 0, "at"))
    pinned: bool = False
    verdict: str | None = Field(None, validation_alias=AliasPath("decision", "verdict"))
    champion_outcome: str | None = Field(
        None, validation_alias=AliasPath("decision", "against_champion", "outcome")
    )
    profile: str = Field(validation_alias=AliasPath("submission", "profile"))
    blend_kind: str | None = Field(None, validation_alias=AliasPath("blend", "kind"))
    service_url: str | None = None


def listing(registry: Registry) -> Iterator[tuple[Listed, float | None]]:
    """Oldest first, each with its family-friendly score."""
    query = sa.select(sa.cast(_rows.record, sa.Text), _rows.family_friendly_score).order_by(_rows.number)
    with registry.database.reading() as connection:
        for document, score in connection.execute(query.execution_options(yield_per=100)):
            yield Listed.model_validate_json(document), score
