"""`greenroom activate`: start a service again."""

import click

from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option
from greenroom.cli.options import why_option
from greenroom.lifecycle.capacity import bring_live
from greenroom.users import current_user


@click.command("activate")
@click.argument("name", metavar="ID")
@why_option
@json_option
def command(name: str, why: str, as_json: bool) -> None:
    """Start a submission's service from its stored artifact, if it is inactive or the service has died."""
    with changing(name) as (registry, submission_id):
        record = bring_live(registry, submission_id, by=current_user(), why=why)
    place = f" at {record.service_url}" if record.service_url else "."
    print_change(record, f"{submission_id} is deployed{place}", as_json=as_json)
