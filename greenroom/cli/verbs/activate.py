"""`greenroom activate`: start a service again."""

import getpass

import click

from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option
from greenroom.cli.options import why_option
from greenroom.lifecycle.capacity import keep_within_limits
from greenroom.lifecycle.transitions import activate, needs_activation
from greenroom.registry.platform import last_seen


@click.command("activate")
@click.argument("name", metavar="ID")
@why_option
@json_option
def command(name: str, why: str, as_json: bool) -> None:
    """Start a submission's service from its stored artifact, if it is inactive or the service has died."""
    with changing(name) as (registry, submission_id):
        if needs_activation(registry, submission_id):
            keep_within_limits(registry, last_seen(registry).settings.target.max_live_services, arriving=1)
            activate(registry, submission_id, by=getpass.getuser(), why=why)
        record = registry.get(submission_id)
    print_change(record, f"{submission_id} is deployed at {record.service_url}", as_json=as_json)
