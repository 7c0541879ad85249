"""The leaderboard, as a page and as CSV."""

import asyncio
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from pydantic import Field

from greenroom.arena.exports import csv_lines
from greenroom.arena.leaderboard import CSV_COLUMNS, View, count_matches, csv_row, leaderboard, ranked
from greenroom.arena.scoreboard import count_battles, rated_battles, update_ratings
from greenroom.lifecycle.champion import current_champion
from greenroom.registry.platform import is_paused, last_seen
from greenroom.registry.record import Record
from greenroom.schema import parse
from greenroom.web.context import context_of
from greenroom.web.downloads import download
from greenroom.web.pages.axis import Axis
from greenroom.web.rendering import render

PAGE_ROWS = 100

router = APIRouter()


class _Query(View):
    page: int = Field(1, ge=1, le=10**6)

    def link(self, path: str = "/", **changes: object) -> str:
        kept = self.model_dump(exclude_defaults=True, exclude={"page"}) | changes
        return f"{path}?{urlencode({key: value for key, value in kept.items() if value})}".rstrip("?")


@router.get("/")
async def page(request: Request) -> Response:
    query = _query(request)
    await context_of(request).refresher.catch_up()
    return await asyncio.to_thread(_render, request, query)


@router.get("/leaderboard.csv")
def as_csv(request: Request) -> Response:
    registry, query = context_of(request).registry, _query(request)
    update_ratings(registry)
    rows = map(csv_row, ranked(registry, query))
    return download("leaderboard.csv", "text/csv", csv_lines(CSV_COLUMNS, rows))


def _query(request: Request) -> _Query:
    return parse(_Query, {key: value for key, value in request.query_params.items() if value}, "The address")


def _render(request: Request, query: _Query) -> Response:
    registry = context_of(request).registry
    matches = count_matches(registry, query)
    pages = max(1, -(-matches // PAGE_ROWS))
    query = query.model_copy(update={"page": min(query.page, pages)})
    records = leaderboard(registry, query, limit=PAGE_ROWS, offset=(query.page - 1) * PAGE_ROWS)
    battles = count_battles(registry)
    return render(
        request,
        "leaderboard.html",
        query=query,
        records=records,
        matches=matches,
        pages=pages,
        axis=_axis(records),
        scales=list(dict.fromkeys(record.score_scale for record in records if record.score)),
        champion=current_champion(registry),
        submissions=count_matches(registry, View()),
        live=count_matches(registry, View(status="deployed")),
        pending=count_matches(registry, View(status="pending")),
        battles=battles,
        unrated_battles=battles - rated_battles(registry),
        settings=last_seen(registry).settings.arena,
        is_paused=is_paused(registry),
    )


def _axis(records: list[Record]) -> Axis | None:
    """One very wide interval runs off the edge, and does not squeeze the others."""
    standings = [record.standing for record in records if record.standing and record.standing.is_rated]
    if not standings:
        return None
    margins = sorted(standing.margin for standing in standings)
    longest = max(2 * margins[len(margins) // 2], 10)
    return Axis.around(
        min(standing.rating - min(standing.margin, longest) - 1 for standing in standings),
        max(standing.rating + min(standing.margin, longest) + 1 for standing in standings),
    )
