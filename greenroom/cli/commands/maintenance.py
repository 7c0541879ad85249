"""`logs`, `doctor` and `gc`: finding what went wrong with a submission or the platform, and freeing the cache."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict

import click

from greenroom.cli.console import json_option, print_json, print_result, print_table, print_text
from greenroom.cli.doctor.checks import (
    Check,
    check_database,
    check_hub,
    check_store,
    machine_checks,
    run_checks,
)
from greenroom.cli.hosting.connection import prefect_api, standing_url
from greenroom.errors import BadInputError, GreenroomError
from greenroom.formats.units import format_bytes
from greenroom.pipeline.lifecycle.cache import Cache, Entry
from greenroom.settings import Settings
from greenroom.storage.registry.choices import choice_owning
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import Registry
from greenroom.targets.factory import open_target

_Outcomes = list[tuple[Entry, str | None]]


@click.command("logs")
@click.argument("submission_id", metavar="ID")
@click.option("--service", is_flag=True, help="The service's own output, in place of the pipeline's log.")
@json_option
def logs_command(submission_id: str, service: bool, as_json: bool) -> None:
    """Print a submission's log."""
    registry = Registry.open(create=False)
    if service:
        texts = _service_log(registry, submission_id).splitlines()
        entries = [{"message": text} for text in texts]
    else:
        lines = registry.log_lines(registry.get(submission_id).submission_id)
        texts = [f"{line.time} {line.level:7} {line.message}" for line in lines]
        entries = [asdict(line) for line in lines]
    print_result(entries, "\n".join(texts), as_json)


def _service_log(registry: Registry, name: str) -> str:
    """A candidate of `choose` has no record, and its failure points here too."""
    if re.fullmatch(r"[\w-]+", name) and choice_owning(registry, name):
        return open_target(last_seen(registry).settings).service_log(name)
    record = registry.get(name)
    return open_target(record.settings).service_log(record.submission_id)


@click.command("doctor")
@json_option
@click.pass_context
def doctor_command(context: click.Context, as_json: bool) -> None:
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


def platform_checks(settings: Settings, needs: str) -> Iterator[Check]:
    """`needs` is the check that found the settings."""
    yield Check("hub", lambda: check_hub(settings.hub), needs)
    yield Check("store", lambda: check_store(settings), needs)
    if settings.target.type == "kubernetes":
        from greenroom.cli.doctor import cluster

        yield from cluster.checks(settings)
    else:
        yield from machine_checks(settings.target, needs)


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


@click.command("gc")
@click.option("--dry-run", is_flag=True, help="Show what would be freed, and free nothing.")
@click.option(
    "--keep-gb", type=float, default=0, metavar="GB", help="Keep this much of the most recently used."
)
@json_option
def gc_command(dry_run: bool, keep_gb: float, as_json: bool) -> None:
    """Free the cache: the weights and artifacts of rejected and failed submissions, and those of none."""
    if not 0 <= keep_gb < math.inf:
        raise BadInputError(f"--keep-gb should be a number of 0 or more, not {keep_gb}.")
    registry = Registry.open(create=False)
    settings = last_seen(registry).settings
    outcomes = Cache(registry, settings).shrink(keep_gb * 1e9, dry_run=dry_run)
    freed = sum(entry.bytes for entry, why in outcomes if not why)
    kept = sum(entry.bytes for entry, why in outcomes if why)
    if as_json:
        bound = round(settings.store.cache_gb * 1e9)
        totals = {"freed_bytes": freed, "kept_bytes": kept, "bound_bytes": bound}
        print_json({"dry_run": dry_run, **totals, "entries": _as_json(outcomes)})
    elif outcomes:
        _print_entries(outcomes, "would be freed" if dry_run else "freed")
        print_text(
            f"{'Would free' if dry_run else 'Freed'} {format_bytes(freed)}, leaving {format_bytes(kept)}. "
            f"The bound is {settings.store.cache_gb:g} GB (store.cache_gb)."
        )
    else:
        print_text("The cache is empty. A submission's own artifact goes with `teardown`.")


def _as_json(outcomes: _Outcomes) -> list[dict[str, object]]:
    return [
        {
            "weights_key": entry.weights_key,
            "model": entry.model,
            "bytes": entry.bytes,
            "used": entry.used.isoformat(timespec="seconds"),
            "kept_because": why,
        }
        for entry, why in outcomes
    ]


def _print_entries(outcomes: _Outcomes, freed: str) -> None:
    rows = [
        (
            entry.weights_key[:12],
            entry.model,
            format_bytes(entry.bytes),
            f"{entry.used.astimezone():%Y-%m-%d %H:%M}",
            f"kept: {why}" if why else freed,
        )
        for entry, why in outcomes
    ]
    print_table(("WEIGHTS", "MODEL", "SIZE", "LAST USED", "OUTCOME"), rows)
