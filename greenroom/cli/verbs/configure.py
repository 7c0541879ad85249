"""`greenroom configure`: save the blocks from a platform file."""

from pathlib import Path

import click

from greenroom.cli.console import json_option, print_json, print_text
from greenroom.cli.differences import differences
from greenroom.cli.hosting.connection import prefect_api
from greenroom.cli.progress import showing_progress
from greenroom.platform_file import read_platform_file
from greenroom.registry.registry import Registry


@click.command("configure")
@click.option("-f", "--file", type=Path, metavar="FILE", required=True, help="A platform file, YAML or JSON.")
@json_option
def command(file: Path, as_json: bool) -> None:
    """Check a platform file, save a block for each section, and print each value that changes.

    In `evaluation`, a key that the file leaves out stays as it is. In other sections it takes its default.
    """
    platform = read_platform_file(file)
    with showing_progress(), prefect_api():
        from greenroom.blocks.platform import load_settings, register_block_types, save_blocks

        register_block_types()
        changes = list(differences(*save_blocks(platform)))
        settings = load_settings(Registry.open())
    for line in changes:
        print_text(line, err=as_json)
    if as_json:
        print_json(settings.model_dump(mode="json"))
    else:
        outcome = "New submissions use them." if changes else "No value has changed."
        print_text(f"Saved: {', '.join(platform.sections)}. {outcome}")
