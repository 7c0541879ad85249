"""The commands that change a submission without running a flow: its service, its pin, the champion, and blends."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click

from greenroom.arena.blends import make_blend
from greenroom.arena.scoreboard import update_ratings
from greenroom.cli.console import json_option, print_result, program
from greenroom.cli.hosting.connection import prefect_api, standing_url
from greenroom.cli.options import force_option, why_option
from greenroom.cli.progress import showing_progress
from greenroom.errors import GreenroomError
from greenroom.pipeline.lifecycle.capacity import ensure_active
from greenroom.pipeline.lifecycle.champion import previous_champion, promote, refuse_on_objection, rollback
from greenroom.pipeline.lifecycle.reaper import close_dead_runs
from greenroom.pipeline.lifecycle.transitions import deactivate, set_pinned, teardown
from greenroom.pipeline.public_record import public_record
from greenroom.storage.records.record import Record
from greenroom.storage.registry.registry import Registry
from greenroom.system.processes import interrupt_once
from greenroom.system.users import current_user

logger = logging.getLogger(__name__)


@click.command("activate")
@click.argument("name", metavar="ID")
@why_option
@json_option
def activate_command(name: str, why: str, as_json: bool) -> None:
    """Start a submission's service from its stored artifact, if it is inactive or the service has died."""
    with _changing(name) as (registry, submission_id):
        record = ensure_active(registry, submission_id, by=current_user(), why=why)
    place = f" at {record.service_url}" if record.service_url else "."
    _print_change(record, f"{submission_id} is deployed{place}", as_json=as_json)


@click.command("deactivate")
@click.argument("name", metavar="ID")
@force_option
@why_option
@json_option
def deactivate_command(name: str, force: bool, why: str, as_json: bool) -> None:
    """Stop a submission's service. Its artifact stays, so `activate` is quick."""
    with _changing(name) as (registry, submission_id):
        record = deactivate(registry, submission_id, by=current_user(), why=why, force=force)
    _print_change(record, f"{submission_id} is {record.status}.", as_json=as_json)


@click.command("teardown")
@click.argument("name", metavar="ID")
@force_option
@why_option
@json_option
def teardown_command(name: str, force: bool, why: str, as_json: bool) -> None:
    """Stop a submission's service and delete its artifact, unless another shares it. The record stays."""
    with _changing(name) as (registry, submission_id):
        record = teardown(registry, submission_id, by=current_user(), why=why, force=force)
    _print_change(record, f"{submission_id} is {record.status}.", as_json=as_json)


@click.command("pin")
@click.argument("name", metavar="ID")
@json_option
def pin_command(name: str, as_json: bool) -> None:
    """Keep a submission live: it is never retired, and `up` starts it again if its service is lost."""
    registry = Registry.open(create=False)
    record = set_pinned(registry, registry.get(name).submission_id, True)
    _print_change(record, f"{record.submission_id} is pinned.", as_json=as_json)


@click.command("unpin")
@click.argument("name", metavar="ID")
@json_option
def unpin_command(name: str, as_json: bool) -> None:
    """Let a submission be deactivated to make room again."""
    registry = Registry.open(create=False)
    record = set_pinned(registry, registry.get(name).submission_id, False)
    _print_change(record, f"{record.submission_id} is not pinned.", as_json=as_json)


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
    from greenroom.pipeline.lifecycle.comparison import compare_with_champion  # This brings in aiohttp.

    with _changing(name) as (registry, submission_id):
        update_ratings(registry)
        if not force:
            refuse_on_objection(registry, registry.get(submission_id))
        ensure_active(registry, submission_id, by=current_user(), why=why)
        champion = None if force else compare_with_champion(registry, submission_id)
        record = promote(registry, submission_id, by=current_user(), why=why, force=force, replacing=champion)
    _print_change(record, f"{submission_id} is the champion.", as_json=as_json)


@click.command("rollback")
@why_option
@json_option
def rollback_command(why: str, as_json: bool) -> None:
    """Make the previous champion the champion again, starting its service if need be."""
    with _changing(previous_champion(Registry.open(create=False)).submission_id) as (registry, submission_id):
        ensure_active(registry, submission_id, by=current_user(), why=why)
        record = rollback(registry, by=current_user(), why=why)
    _print_change(record, f"{record.submission_id} is the champion again.", as_json=as_json)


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
    with _changing(names[0]) as (registry, _):
        record = make_blend(
            registry, names, by=current_user(), by_reward=reward, display_name=display_name, force=force
        )
    blend = record.submission_id
    _print_change(record, f'{blend} is deployed. Try: {program()} chat {blend} "Hello!"', as_json=as_json)


@contextmanager
def _changing(name: str) -> Iterator[tuple[Registry, str]]:
    """Yields the registry and the submission's id. If a Prefect server is running, it hears of the changes."""
    registry = Registry.open(create=False)
    record = registry.get(name)
    interrupt_once()
    with showing_progress(), ExitStack() as stack:
        if standing_url():
            try:
                stack.enter_context(prefect_api())
                from greenroom.flows.runtime.events import open_registry

                registry = open_registry()
            except GreenroomError as error:
                logger.warning("No event will be sent. %s", error)
        close_dead_runs(registry, record)
        yield registry, record.submission_id


def _print_change(record: Record, text: str, *, as_json: bool) -> None:
    print_result(public_record(record), text, as_json)
