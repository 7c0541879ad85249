"""Labelled rows of text, wrapped to the terminal."""

import shutil
import textwrap
from collections.abc import Iterable

import click

from greenroom.cli.console import in_columns, inert
from greenroom.evaluation.measures.base import Row
from greenroom.evaluation.results import Decision, GateResult

LABEL_WIDTH = 12
_MARKS = {"pass": "pass", "fail": "FAIL", "undecided": "undecided"}

Rows = Iterable[Row]


def print_rows(rows: Rows) -> None:
    width = max(40, min(shutil.get_terminal_size().columns, 120) - LABEL_WIDTH - 2)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    for label, content in rows:
        if isinstance(content, str):
            lines = [line for paragraph in inert(content).splitlines() for line in wrapper.wrap(paragraph)]
        else:
            lines = inert(in_columns(content)).splitlines()
        for index, line in enumerate(lines):
            click.echo(f"  {label if index == 0 else '':{LABEL_WIDTH}}{line}")


def champion_rows(decision: Decision) -> Rows:
    if against := decision.against_champion:
        yield "outcome", f"{against.headline}. {against.reason}"


def print_gates(gates: Iterable[GateResult]) -> None:
    print_rows((f"  {_MARKS[gate.outcome]}", gate.reason) for gate in gates)
