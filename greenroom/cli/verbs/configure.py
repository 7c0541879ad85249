"""`greenroom configure`: save the blocks from a platform file."""

from pathlib import Path

import click

from greenroom.cli.console import json_option, print_json, print_text
from greenroom.cli.hosting.connection import prefect_api
from greenroom.cli.progress import showing_progress
from greenroom.platform_file import read_platform_file
from greenroom.registry.registry import Registry


@click.command("configure")
@click.option("-f", "--file", type=Path, metavar="FILE", required=True, help="A platform file, YAML or JSON.")
@json_option
def command(file: Path, as_json: bool) -> None:
    """Check a platform file and save a block for each section. Other blocks stay as they are."""
    platform = read_platform_file(file)
    with showing_progress(), prefect_api():
        from greenroom.blocks.platform import load_settings, register_block_types, save_blocks

        register_block_types()
        save_blocks(platform)
        settings = load_settings(Registry.open())
    if as_json:
        print_json(settings.model_dump(mode="json"))
    else:
        print_text(f"Saved: {', '.join(platform.sections)}. New submissions use them.")
