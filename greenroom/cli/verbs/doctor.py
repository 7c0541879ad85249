"""`greenroom doctor`: check each configured part."""

from collections.abc import Iterator

import click

from greenroom.cli.console import json_option, print_json, print_text
from greenroom.cli.hosting.connection import prefect_api, standing_url
from greenroom.doctor.check import Check, run_checks
from greenroom.doctor.platform import platform_checks
from greenroom.doctor.storage import check_database
from greenroom.errors import GreenroomError
from greenroom.registry.platform import last_seen
from greenroom.registry.registry import Registry
from greenroom.settings import Settings


@click.command("doctor")
@json_option
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Check the database, the blocks, the Hub token, the store and the cluster, and say how to fix what fails."""
    outcomes = []
    for outcome in run_checks(_checks(context)):
        outcomes.append(outcome)
        print_text(f"{outcome.status:<8} {outcome.name:<12} {outcome.detail}", err=as_json)
    if as_json:
        print_json([outcome.model_dump() for outcome in outcomes])
    if failed := [outcome.name for outcome in outcomes if outcome.status == "failed"]:
        raise GreenroomError(f"To fix: {', '.join(failed)}.")


def _checks(context: click.Context) -> Iterator[Check]:
    settings = Settings()

    def find_settings() -> str:
        nonlocal settings
        settings, origin = _current_settings(context)
        return f"{settings.store.type} store and {settings.target.type} target, {origin}."

    yield Check("database", check_database)
    yield Check("blocks", find_settings, needs="database", deadline=None)
    yield from platform_checks(settings, needs="blocks")


def _current_settings(context: click.Context) -> tuple[Settings, str]:
    """Prefect is started only for a secret that it keeps."""
    registry = Registry.open()
    seen = last_seen(registry)
    names_block = any(getattr(section, "credentials", None) for _, section in seen.settings)
    if not (standing_url() or seen.has_hub_token or names_block):
        return seen.settings, "as last seen by a run or `configure`"
    url = context.with_resource(prefect_api())
    from greenroom.blocks.platform import load_settings

    return load_settings(registry), f"from Prefect at {url}"
