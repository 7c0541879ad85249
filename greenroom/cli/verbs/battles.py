"""`greenroom battles`: votes from and to files."""

import itertools
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import click

from greenroom.arena.battles import exported_battles
from greenroom.arena.exports import csv_lines, jsonl_lines
from greenroom.arena.files import import_battles
from greenroom.arena.scoreboard import update_ratings
from greenroom.cli.console import json_option, print_json, print_text, program
from greenroom.errors import BadInputError
from greenroom.registry.registry import Registry
from greenroom.users import current_user


@click.group("battles")
def command() -> None:
    """Import and export battles."""


@command.command("import")
@click.argument("file", type=Path)
@click.option(
    "--force", is_flag=True, help="Also of submissions whose verdict is not ship. This is recorded."
)
@json_option
def import_(file: Path, force: bool, as_json: bool) -> None:
    """Count the battles of a CSV or JSONL file: winner, loser and, if you have one, battle_id."""
    registry = Registry.open(create=False)
    imported = import_battles(registry, file, forced_by=current_user() if force else None)
    update_ratings(registry)
    if as_json:
        print_json(asdict(imported))
        return
    notes = [f" {imported.repeated:,} had been counted before."] * bool(imported.repeated)
    notes += [f" Ties do not count: {imported.ties:,} left out."] * bool(imported.ties)
    print_text(f"Battles counted: {imported.counted:,}.{''.join(notes)} See: {program()} leaderboard")


@command.command("export")
@click.argument("file", type=Path)
@click.option("--for-training", is_flag=True, help="Only those that have prompt, chosen and rejected.")
@json_option
def export(file: Path, for_training: bool, as_json: bool) -> None:
    """Write the battles as JSONL, with prompt, chosen and rejected where the texts are known.

    A FILE that ends in .csv gets the outcomes alone. - is stdout.
    """
    is_csv, is_stdout = file.suffix.lower() == ".csv", str(file) == "-"
    if is_csv and for_training:
        raise BadInputError("CSV has the outcomes alone. For training, name a .jsonl file.")
    if is_stdout and as_json:
        raise BadInputError("With --json, name a FILE: stdout is taken.")
    counter = itertools.count()
    battles = exported_battles(Registry.open(create=False), only_with_texts=for_training)
    rows = (row for row, _ in zip(battles, counter, strict=False))
    lines = csv_lines(("battle_id", "winner", "loser", "time"), rows) if is_csv else jsonl_lines(rows)
    if is_stdout:
        sys.stdout.writelines(lines)
        return
    _write(file, lines)
    if as_json:
        print_json({"exported": next(counter)})
    else:
        print_text(f"Battles written to {file}: {next(counter):,}.")


def _write(file: Path, lines: Iterable[str]) -> None:
    try:
        with file.open("w", encoding="utf-8", newline="") as out:
            out.writelines(lines)
    except OSError as error:
        raise BadInputError(f"Cannot write {file}: {error.strerror}. Check the path.") from None
