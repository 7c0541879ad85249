"""Labelled rows of text, wrapped to the terminal."""

import shutil
import textwrap
from collections.abc import Iterable

import click

from greenroom.cli.console import inert
from greenroom.evaluation.results import GateResult

LABEL_WIDTH = 12
_MARKS = {"pass": "pass", "fail": "FAIL", "undecided": "undecided"}

Rows = Iterable[tuple[str, str]]


class Table(str):
    """Lines in columns, which wrapping would scramble."""


def print_rows(rows: Rows) -> None:
    width = max(40, min(shutil.get_terminal_size().columns, 120) - LABEL_WIDTH - 2)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    for label, text in rows:
        lines = inert(text).splitlines()
        if not isinstance(text, Table):
            lines = [line for paragraph in lines for line in wrapper.wrap(paragraph)]
        for index, line in enumerate(lines):
            click.echo(f"  {label if index == 0 else '':{LABEL_WIDTH}}{line}")


def print_gates(gates: Iterable[GateResult]) -> None:
    print_rows((f"  {_MARKS[gate.outcome]}", gate.reason) for gate in gates)
