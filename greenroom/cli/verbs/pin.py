"""`greenroom pin`: keep a service live."""

import click

from greenroom.cli.changes import print_change
from greenroom.cli.console import json_option
from greenroom.registry.registry import Registry


@click.command("pin")
@click.argument("name", metavar="ID")
@json_option
def command(name: str, as_json: bool) -> None:
    """Spare a submission when services are deactivated to make room."""
    registry = Registry.open(create=False)
    record = registry.set(registry.get(name).submission_id, pinned=True)
    print_change(record, f"{record.submission_id} is pinned.", as_json=as_json)
