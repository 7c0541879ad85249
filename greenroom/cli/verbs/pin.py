"""`greenroom pin`: keep a service live."""

import click

from greenroom.cli.changes import print_change
from greenroom.cli.console import json_option
from greenroom.lifecycle.transitions import set_pinned
from greenroom.registry.registry import Registry


@click.command("pin")
@click.argument("name", metavar="ID")
@json_option
def command(name: str, as_json: bool) -> None:
    """Keep a submission live: it is never retired, and `up` starts it again if its service is lost."""
    registry = Registry.open(create=False)
    record = set_pinned(registry, registry.get(name).submission_id, True)
    print_change(record, f"{record.submission_id} is pinned.", as_json=as_json)
