"""`greenroom resume`: undo `pause`."""

import click

from greenroom.cli.console import json_option, print_json, print_text, program
from greenroom.cli.hosting.schedules import run_soon
from greenroom.registry.platform import set_paused
from greenroom.registry.registry import Registry


@click.command("resume")
@json_option
def command(as_json: bool) -> None:
    """Go on after `pause`, and catch up with the newest commit of each repo."""
    set_paused(Registry.open(), False)
    is_catching_up = run_soon("watch", "reap")
    if as_json:
        print_json({"paused": False})
    else:
        print_text(
            "Resumed, and catching up." if is_catching_up else f"Resumed. `{program()} up` will catch up."
        )
