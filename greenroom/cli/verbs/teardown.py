"""`greenroom teardown`: stop a service and delete its artifact."""

import click

from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option
from greenroom.cli.options import force_option, why_option
from greenroom.lifecycle.transitions import teardown
from greenroom.users import current_user


@click.command("teardown")
@click.argument("name", metavar="ID")
@force_option
@why_option
@json_option
def command(name: str, force: bool, why: str, as_json: bool) -> None:
    """Stop a submission's service and delete its artifact, unless another shares it. The record stays."""
    with changing(name) as (registry, submission_id):
        record = teardown(registry, submission_id, by=current_user(), why=why, force=force)
    print_change(record, f"{submission_id} is {record.status}.", as_json=as_json)
