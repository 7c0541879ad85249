"""`greenroom gc`: show and free what the cache holds."""

import math

import click

from greenroom.cli.console import json_option, print_json, print_table, print_text
from greenroom.errors import BadInputError
from greenroom.lifecycle.cache import Cache, Entry
from greenroom.registry.platform import last_seen
from greenroom.registry.registry import Registry
from greenroom.units import format_bytes

_Outcomes = list[tuple[Entry, str | None]]


@click.command("gc")
@click.option("--dry-run", is_flag=True, help="Show what would be freed, and free nothing.")
@click.option(
    "--keep-gb", type=float, default=0, metavar="GB", help="Keep this much of the most recently used."
)
@json_option
def command(dry_run: bool, keep_gb: float, as_json: bool) -> None:
    """Free the cache: the weights and artifacts of rejected and failed submissions, and those of none."""
    if not 0 <= keep_gb < math.inf:
        raise BadInputError(f"--keep-gb should be a number of 0 or more, not {keep_gb}.")
    registry = Registry.open(create=False)
    settings = last_seen(registry).settings
    outcomes = Cache(registry, settings).shrink(keep_gb * 1e9, dry_run=dry_run)
    freed = sum(entry.bytes for entry, why in outcomes if not why)
    kept = sum(entry.bytes for entry, why in outcomes if why)
    if as_json:
        totals = {
            "freed_bytes": freed,
            "kept_bytes": kept,
            "bound_bytes": round(settings.store.cache_gb * 1e9),
        }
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
