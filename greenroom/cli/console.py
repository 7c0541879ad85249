"""What commands print: results on stdout, everything else on stderr."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def json_option(command: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print one JSON value on stdout.")(command)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
