"""`greenroom pause`: hold still during an incident."""

import click

from greenroom.cli.console import json_option, print_json, print_text, program
from greenroom.registry.platform import set_paused
from greenroom.registry.registry import Registry


@click.command("pause")
@json_option
def command(as_json: bool) -> None:
    """Stop triggers, the reaper and automatic deactivation. Runs under way, and your own commands, go on."""
    set_paused(Registry.open(), True)
    if as_json:
        print_json({"paused": True})
    else:
        print_text(f"Paused. New commits wait until: {program()} resume")
