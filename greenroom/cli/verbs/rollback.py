"""`greenroom rollback`: bring back the previous champion."""

import getpass

import click

from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option
from greenroom.cli.options import why_option
from greenroom.lifecycle.capacity import bring_live
from greenroom.lifecycle.champion import previous_champion, rollback
from greenroom.registry.registry import Registry


@click.command("rollback")
@why_option
@json_option
def command(why: str, as_json: bool) -> None:
    """Make the previous champion the champion again, starting its service if need be."""
    with changing(previous_champion(Registry.open(create=False)).submission_id) as (registry, submission_id):
        bring_live(registry, submission_id, by=getpass.getuser(), why=why)
        record = rollback(registry, by=getpass.getuser(), why=why)
    print_change(record, f"{record.submission_id} is the champion again.", as_json=as_json)
