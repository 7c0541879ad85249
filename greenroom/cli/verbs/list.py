"""`greenroom list`: every submission."""

import click

from greenroom.arena.scoreboard import update_ratings
from greenroom.cli.console import json_option, print_json_list, print_table, print_text, program
from greenroom.registry.listing import listing
from greenroom.registry.platform import is_paused
from greenroom.registry.public import public_record
from greenroom.registry.registry import Registry
from greenroom.registry.succession import champion_id


@click.command("list")
@json_option
def command(as_json: bool) -> None:
    """List the submissions, the newest last."""
    registry = Registry.open(create=False)
    if as_json:  # The table has no ratings.
        update_ratings(registry)
        print_json_list(map(public_record, registry.each_record()))
    elif rows := _rows(registry):
        print_table(
            ("ID", "STATUS", "VERDICT", "VS CHAMPION", "SCORE", "PROFILE", "SUBMITTED", "SERVICE"), rows
        )
    else:
        print_text(f"No submissions yet. Make one with: {program()} submit ORG/NAME")
    if is_paused(registry):
        print_text(f"Greenroom is paused. To go on: {program()} resume", err=True)


def _rows(registry: Registry) -> list[tuple[str, ...]]:
    champion = champion_id(registry)
    return [
        (
            listed.submission_id,
            listed.status + ", champion" * (listed.submission_id == champion) + ", pinned" * listed.pinned,
            listed.verdict or "-",
            listed.champion_outcome or "-",
            "-" if score is None else f"{score:.2f}",
            listed.blend_kind or listed.profile,
            f"{listed.timestamp.astimezone():%Y-%m-%d %H:%M}",
            listed.service_url or "-",
        )
        for listed, score in listing(registry)
    ]
