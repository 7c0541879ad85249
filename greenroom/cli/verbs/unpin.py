"""`greenroom unpin`: undo `pin`."""

import click

from greenroom.cli.changes import print_change
from greenroom.cli.console import json_option
from greenroom.lifecycle.transitions import set_pinned
from greenroom.registry.registry import Registry


@click.command("unpin")
@click.argument("name", metavar="ID")
@json_option
def command(name: str, as_json: bool) -> None:
    """Let a submission be deactivated to make room again."""
    registry = Registry.open(create=False)
    record = set_pinned(registry, registry.get(name).submission_id, False)
    print_change(record, f"{record.submission_id} is not pinned.", as_json=as_json)
