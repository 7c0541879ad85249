"""`greenroom show`: one submission."""

import click

from greenroom.arena.scoreboard import update_ratings
from greenroom.cli.console import json_option, print_json
from greenroom.cli.summary import print_summary
from greenroom.registry.public import public_record
from greenroom.registry.registry import Registry


@click.command("show")
@click.argument("submission_id", metavar="ID")
@json_option
def command(submission_id: str, as_json: bool) -> None:
    """Show a submission's summary, or with --json its whole record."""
    registry = Registry.open(create=False)
    update_ratings(registry)
    record = registry.get(submission_id)
    if as_json:
        print_json(public_record(record))
    else:
        print_summary(record)
