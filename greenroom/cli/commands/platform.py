"""`configure`, `pause` and `resume`: what holds for the whole platform."""

from pathlib import Path

import click

from greenroom.cli.console import differences, json_option, print_result, print_text, program
from greenroom.cli.hosting.connection import prefect_api, run_soon
from greenroom.cli.progress import showing_progress
from greenroom.settings.platform_file import read_platform_file
from greenroom.storage.registry.platform import set_paused
from greenroom.storage.registry.registry import Registry


@click.command("configure")
@click.option("-f", "--file", type=Path, metavar="FILE", required=True, help="A platform file, YAML or JSON.")
@json_option
def configure_command(file: Path, as_json: bool) -> None:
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
    outcome = "New submissions use them." if changes else "No value has changed."
    print_result(
        settings.model_dump(mode="json"), f"Saved: {', '.join(platform.sections)}. {outcome}", as_json
    )


@click.command("pause")
@json_option
def pause_command(as_json: bool) -> None:
    """Stop triggers, the reaper and automatic deactivation. Runs under way, and your own commands, go on."""
    set_paused(Registry.open(), True)
    print_result({"paused": True}, f"Paused. New commits wait until: {program()} resume", as_json)


@click.command("resume")
@json_option
def resume_command(as_json: bool) -> None:
    """Go on after `pause`, and catch up with the newest commit of each repo."""
    set_paused(Registry.open(), False)
    is_catching_up = run_soon("watch", "reap")
    text = "Resumed, and catching up." if is_catching_up else f"Resumed. `{program()} up` will catch up."
    print_result({"paused": False}, text, as_json)
