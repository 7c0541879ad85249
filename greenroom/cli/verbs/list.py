"""`greenroom list`: every submission."""

import click

from greenroom.arena.scoreboard import update_ratings
from greenroom.cli.console import json_option, print_json, print_table, print_text, program
from greenroom.registry.platform import is_paused
from greenroom.registry.public import public_record
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.registry.succession import champion_id


@click.command("list")
@json_option
def command(as_json: bool) -> None:
    """List the submissions, the newest last."""
    registry = Registry.open(create=False)
    if as_json:  # The table has no ratings.
        update_ratings(registry)
    records, champion = registry.records(), champion_id(registry)
    if as_json:
        print_json([public_record(record) for record in records])
    elif records:
        print_table(
            ("ID", "STATUS", "VERDICT", "SCORE", "PROFILE", "SUBMITTED", "SERVICE"),
            [_row(record, champion) for record in records],
        )
    else:
        print_text(f"No submissions yet. Make one with: {program()} submit ORG/NAME")
    if is_paused(registry):
        print_text(f"Greenroom is paused. To go on: {program()} resume", err=True)


def _row(record: Record, champion: str | None) -> tuple[str, ...]:
    score = record.score.score if record.score else None
    return (
        record.submission_id,
        record.status + ", champion" * (record.submission_id == champion) + ", pinned" * record.pinned,
        record.verdict or "-",
        "-" if score is None else f"{score:.2f}",
        record.blend.kind if record.blend else record.submission.profile,
        f"{record.timestamp.astimezone():%Y-%m-%d %H:%M}",
        record.service_url or "-",
    )
