"""`greenroom promote`: make a submission the champion."""

import click

from greenroom.arena.scoreboard import update_ratings
from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option
from greenroom.cli.options import why_option
from greenroom.lifecycle.capacity import bring_live
from greenroom.lifecycle.champion import promote, refuse_on_objection
from greenroom.lifecycle.comparison import compare_with_champion
from greenroom.users import current_user


@click.command("promote")
@click.argument("name", metavar="ID")
@click.option(
    "--force",
    is_flag=True,
    help="Also if its verdict is not ship, or it is worse than the champion or behind it in votes. This is recorded.",
)
@why_option
@json_option
def command(name: str, force: bool, why: str, as_json: bool) -> None:
    """Make a submission the champion, starting its service if need be. The previous one stays live.

    One that has not been measured beside today's champion is compared with it first.
    """
    with changing(name) as (registry, submission_id):
        update_ratings(registry)
        if not force:
            refuse_on_objection(registry, registry.get(submission_id))
        bring_live(registry, submission_id, by=current_user(), why=why)
        champion = None if force else compare_with_champion(registry, submission_id)
        record = promote(registry, submission_id, by=current_user(), why=why, force=force, replacing=champion)
    print_change(record, f"{submission_id} is the champion.", as_json=as_json)
