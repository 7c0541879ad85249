"""`greenroom promote`: make a submission the champion."""

import click

from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option
from greenroom.cli.options import why_option
from greenroom.lifecycle.capacity import bring_live
from greenroom.lifecycle.champion import promote, refuse_unless_shipped
from greenroom.users import current_user


@click.command("promote")
@click.argument("name", metavar="ID")
@click.option("--force", is_flag=True, help="Also if its verdict is not ship. This is recorded.")
@why_option
@json_option
def command(name: str, force: bool, why: str, as_json: bool) -> None:
    """Make a submission the champion, starting its service if need be. The previous one stays live."""
    with changing(name) as (registry, submission_id):
        refuse_unless_shipped(registry.get(submission_id), force=force)
        bring_live(registry, submission_id, by=current_user(), why=why)
        record = promote(registry, submission_id, by=current_user(), why=why, force=force)
    print_change(record, f"{submission_id} is the champion.", as_json=as_json)
