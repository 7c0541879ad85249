"""`greenroom leaderboard`: the submissions by rating."""

import sys
from itertools import groupby

import click

from greenroom.arena.exports import csv_lines
from greenroom.arena.leaderboard import CSV_COLUMNS, View, csv_row, ranked
from greenroom.arena.scoreboard import update_ratings
from greenroom.cli.console import json_option, print_json_list, print_table, print_text, program
from greenroom.errors import BadInputError
from greenroom.registry.platform import last_seen
from greenroom.registry.public import public_record
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.registry.succession import champion_id

_HEADER = ("RANK", "ID", "RATING", "95% INTERVAL", "BATTLES", "WON", "VS CHAMPION", "STATUS")


@click.command("leaderboard")
@click.option("--limit", type=click.IntRange(1, 10**9), metavar="N", help="Only the first N.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def command(limit: int | None, as_csv: bool, as_json: bool) -> None:
    """Rate every battle so far, and list the submissions, the best first."""
    if as_csv and as_json:
        raise BadInputError("Choose one of --csv and --json.")
    registry = Registry.open(create=False)
    update_ratings(registry)
    found = ranked(registry, View(), limit=limit)
    if as_json:
        print_json_list(map(public_record, found))
    elif as_csv:
        sys.stdout.writelines(csv_lines(CSV_COLUMNS, map(csv_row, found)))
    elif records := list(found):
        _print_groups(registry, records)
    else:
        print_text(f"No submissions yet. Make one with: {program()} submit ORG/NAME")


def _print_groups(registry: Registry, records: list[Record]) -> None:
    champion, settings = champion_id(registry), last_seen(registry).settings.arena
    for index, (anchor, group) in enumerate(groupby(records, _anchor)):
        if anchor is None:
            heading = (
                f"Not rated yet: {settings.min_battles:,} or more battles are needed (arena.min_battles)."
            )
        else:
            heading = f"Ratings are relative to {anchor}, at {settings.anchor_rating:g}."
            heading += " These never met those above, and cannot be compared with them." * bool(index)
        print_text("\n" * bool(index) + heading)
        print_table(_HEADER, [_row(record, champion) for record in group])
    if not any(record.standing for record in records):
        print_text(f"\nVote on the Battle page of `{program()} up`, or use: {program()} battles import FILE")


def _anchor(record: Record) -> str | None:
    return record.standing.anchor if record.standing and record.standing.is_rated else None


def _row(record: Record, champion: str | None) -> tuple[str, ...]:
    standing, rank, rating, interval, against = record.standing, "-", "-", "-", "-"
    if standing and standing.is_rated:
        rank, rating, against = str(standing.rank), f"{standing.rating:.0f}", standing.against_champion or "-"
        is_anchor = standing.anchor == record.submission_id
        interval = "anchor" if is_anchor else "{:.0f} to {:.0f}".format(*standing.interval)
    return (
        *(rank, record.submission_id, rating, interval),
        str(standing.battles if standing else 0),
        f"{standing.win_ratio:.0%}" if standing else "-",
        "champion" if record.submission_id == champion else against,
        record.status,
    )
