"""`greenroom activate`: start a service again."""

import getpass

import click

from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option
from greenroom.cli.options import why_option
from greenroom.lifecycle.capacity import bring_live


@click.command("activate")
@click.argument("name", metavar="ID")
@why_option
@json_option
def command(name: str, why: str, as_json: bool) -> None:
    """Start a submission's service from its stored artifact, if it is inactive or the service has died."""
    with changing(name) as (registry, submission_id):
        record = bring_live(registry, submission_id, by=getpass.getuser(), why=why)
    place = f" at {record.service_url}" if record.service_url else "."
    print_change(record, f"{submission_id} is deployed{place}", as_json=as_json)
