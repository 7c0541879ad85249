"""`greenroom deactivate`: stop a service."""

import click

from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option
from greenroom.cli.options import force_option, why_option
from greenroom.lifecycle.transitions import deactivate
from greenroom.users import current_user


@click.command("deactivate")
@click.argument("name", metavar="ID")
@force_option
@why_option
@json_option
def command(name: str, force: bool, why: str, as_json: bool) -> None:
    """Stop a submission's service. Its artifact stays, so `activate` is quick."""
    with changing(name) as (registry, submission_id):
        record = deactivate(registry, submission_id, by=current_user(), why=why, force=force)
    print_change(record, f"{submission_id} is {record.status}.", as_json=as_json)
