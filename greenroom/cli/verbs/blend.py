"""`greenroom blend`: a submission that answers through others."""

import click

from greenroom.arena.blends import make_blend
from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option, program
from greenroom.users import current_user


@click.command("blend")
@click.argument("names", metavar="ID ID...", nargs=-1, required=True)
@click.option("--reward", is_flag=True, help="Ask every member, and let the reward model choose.")
@click.option("--display-name", help="A name for people.")
@click.option("--force", is_flag=True, help="Also with members whose verdict is not ship. This is recorded.")
@json_option
def command(
    names: tuple[str, ...], reward: bool, display_name: str | None, force: bool, as_json: bool
) -> None:
    """Blend deployed submissions into a new one, in which a member drawn at random answers each turn."""
    with changing(names[0]) as (registry, _):
        record = make_blend(
            registry, names, by=current_user(), by_reward=reward, display_name=display_name, force=force
        )
    blend = record.submission_id
    print_change(record, f'{blend} is deployed. Try: {program()} chat {blend} "Hello!"', as_json=as_json)
