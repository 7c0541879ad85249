"""`promote`, `rollback` and `blend`: choosing which submissions answer."""

import click

from greenroom.arena.blends import make_blend
from greenroom.arena.scoreboard import update_ratings
from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option, program
from greenroom.cli.options import why_option
from greenroom.pipeline.lifecycle.capacity import ensure_active
from greenroom.pipeline.lifecycle.champion import previous_champion, promote, refuse_on_objection, rollback
from greenroom.pipeline.lifecycle.comparison import compare_with_champion
from greenroom.storage.registry.registry import Registry
from greenroom.system.users import current_user


@click.command("promote")
@click.argument("name", metavar="ID")
@click.option(
    "--force",
    is_flag=True,
    help="Also if its verdict is not ship, or it is worse than the champion or behind it in votes. This is recorded.",
)
@why_option
@json_option
def promote_command(name: str, force: bool, why: str, as_json: bool) -> None:
    """Make a submission the champion, starting its service if need be. The previous one stays live.

    One that has not been measured beside today's champion is compared with it first.
    """
    with changing(name) as (registry, submission_id):
        update_ratings(registry)
        if not force:
            refuse_on_objection(registry, registry.get(submission_id))
        ensure_active(registry, submission_id, by=current_user(), why=why)
        champion = None if force else compare_with_champion(registry, submission_id)
        record = promote(registry, submission_id, by=current_user(), why=why, force=force, replacing=champion)
    print_change(record, f"{submission_id} is the champion.", as_json=as_json)


@click.command("rollback")
@why_option
@json_option
def rollback_command(why: str, as_json: bool) -> None:
    """Make the previous champion the champion again, starting its service if need be."""
    with changing(previous_champion(Registry.open(create=False)).submission_id) as (registry, submission_id):
        ensure_active(registry, submission_id, by=current_user(), why=why)
        record = rollback(registry, by=current_user(), why=why)
    print_change(record, f"{record.submission_id} is the champion again.", as_json=as_json)


@click.command("blend")
@click.argument("names", metavar="ID ID...", nargs=-1, required=True)
@click.option("--reward", is_flag=True, help="Ask every member, and let the reward model choose.")
@click.option("--display-name", help="A name for people.")
@click.option("--force", is_flag=True, help="Also with members whose verdict is not ship. This is recorded.")
@json_option
def blend_command(
    names: tuple[str, ...], reward: bool, display_name: str | None, force: bool, as_json: bool
) -> None:
    """Blend deployed submissions into a new one, in which a member drawn at random answers each turn."""
    with changing(names[0]) as (registry, _):
        record = make_blend(
            registry, names, by=current_user(), by_reward=reward, display_name=display_name, force=force
        )
    blend = record.submission_id
    print_change(record, f'{blend} is deployed. Try: {program()} chat {blend} "Hello!"', as_json=as_json)
