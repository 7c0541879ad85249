"""`greenroom rollback`: bring back the previous champion."""

import click

from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option
from greenroom.cli.options import why_option
from greenroom.lifecycle.capacity import bring_live
from greenroom.lifecycle.champion import previous_champion, rollback
from greenroom.registry.registry import Registry
from greenroom.users import current_user


@click.command("rollback")
@why_option
@json_option
def command(why: str, as_json: bool) -> None:
    """Make the previous champion the champion again, starting its service if need be."""
    with changing(previous_champion(Registry.open(create=False)).submission_id) as (registry, submission_id):
        bring_live(registry, submission_id, by=current_user(), why=why)
        record = rollback(registry, by=current_user(), why=why)
    print_change(record, f"{record.submission_id} is the champion again.", as_json=as_json)
