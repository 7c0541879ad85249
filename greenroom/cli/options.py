"""The options with which commands describe a submission."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from greenroom.errors import BadInputError
from greenroom.quantization.profiles import PROFILES
from greenroom.submission.location import anchored
from greenroom.submission.overrides import apply_overrides
from greenroom.yamlfiles import read_mapping

F = TypeVar("F", bound=Callable[..., Any])

file_option = click.option("-f", "--file", type=Path, metavar="FILE", help="A submission file, YAML or JSON.")
verbose_option = click.option("--verbose", "-v", is_flag=True, help="Show Prefect's log lines.")
force_option = click.option("--force", is_flag=True, help="Also if it is needed, as a recent champion is.")
why_option = click.option(
    "--why", default="asked for on the command line", help="The reason, for the history."
)


def settings_options(command: F) -> F:
    """Gives the command `revision`, `profile` and `assignments`."""
    for option in (
        click.option(
            "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="As generation_params.best_of=4."
        ),
        click.option("--profile", metavar="|".join(PROFILES), help="How to quantize.  [default: s0]"),
        click.option("--revision", help="A branch, tag or commit."),
    ):
        command = option(command)
    return command


def run_options(command: F) -> F:
    """Gives the command `refresh`, `no_wait` and `verbose`."""
    for option in (
        verbose_option,
        click.option(
            "--no-wait", is_flag=True, help="Hand the run to the worker of `greenroom up`, and return."
        ),
        click.option("--refresh", is_flag=True, help="Build the weights again even if the store has them."),
    ):
        command = option(command)
    return command


def model_or_file(model: str | None, file: Path | None) -> dict[str, Any]:
    """The file's keys, if there is a file. A model that is given too wins over the file's."""
    if file is None and not model:
        raise BadInputError("Name a model (a Hub id, a Hub URL or a folder), or a submission file with -f.")
    typed = read_mapping(file) if file else {}
    for key in ("model_repo", "reward_model"):
        if file and isinstance(typed.get(key), str):
            typed[key] = anchored(typed[key], file.parent)
    return typed | ({"model_repo": model} if model else {})


def overridden(
    typed: Mapping[str, Any], revision: str | None, profile: str | None, assignments: Iterable[str]
) -> dict[str, Any]:
    flags = {key: value for key, value in (("revision", revision), ("profile", profile)) if value}
    return apply_overrides({**typed, **flags}, assignments)
