"""What commands print: results on stdout, everything else on stderr."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

# Names and replies come from others, and must not be able to drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def json_option(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print one JSON value on stdout.")(command)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_json_list(values: Iterable[object]) -> None:
    """An item to a line, each as it comes."""
    before = "["
    for value in values:
        click.echo(f"{before}\n  {json.dumps(value)}", nl=False)
        before = ","
    click.echo("[]" if before == "[" else "\n]")


def inert(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_text(text: str, *, err: bool = False) -> None:
    click.echo(inert(text), err=err)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[" ".join(inert(cell).split()) for cell in row] for row in (header, *rows)]
    click.echo(in_columns(lines))


def in_columns(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def program() -> str:
    """How the user calls us: scripts/run says so, since `greenroom` is then not on their PATH."""
    return os.environ.get("GREENROOM_PROGRAM", "greenroom")
