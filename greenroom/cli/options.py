"""The options with which commands describe a submission."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from greenroom.errors import BadInputError
from greenroom.formats.profiles import PROFILES
from greenroom.formats.yaml import read_mapping
from greenroom.submission.names import anchored
from greenroom.submission.submission import apply_overrides, assigned_place

F = TypeVar("F", bound=Callable[..., Any])

file_option = click.option("-f", "--file", type=Path, metavar="FILE", help="A submission file, YAML or JSON.")
verbose_option = click.option("--verbose", "-v", is_flag=True, help="Show Prefect's log lines.")
force_option = click.option("--force", is_flag=True, help="Also if it is needed, as a recent champion is.")
why_option = click.option(
    "--why", default="asked for on the command line", help="The reason, for the history."
)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Several decorators as one, in the order in which `--help` lists them."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def set_option(hint: str) -> Callable[[F], F]:
    return click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help=hint)


settings_options = together(
    click.option("--revision", help="A branch, tag or commit."),
    click.option("--profile", metavar="|".join(PROFILES), help="How to quantize.  [default: s0]"),
    set_option("As generation_params.best_of=4."),
)
run_options = together(
    click.option("--refresh", is_flag=True, help="Build the weights again even if the store has them."),
    click.option("--no-wait", is_flag=True, help="Hand the run to the worker of `greenroom up`, and return."),
    verbose_option,
)


@contextmanager
def typed_submission(
    model: str | None,
    file: Path | None,
    revision: str | None,
    profile: str | None,
    assignments: Collection[str],
) -> Iterator[dict[str, Any]]:
    """The file's keys, with the command's own over them. A refusal of them names the file's lines."""
    given = {"model_repo": model} if model else {}
    if file is None:
        if not model:
            raise BadInputError(
                "Name a model (a Hub id, a Hub URL or a folder), or a submission file with -f."
            )
        yield overridden(given, revision, profile, assignments)
        return
    read = read_mapping(file)
    folders = {
        key: anchored(value, file.parent)
        for key in ("model_repo", "reward_model")
        if isinstance(value := read.values.get(key), str)
    }
    typed = overridden(read.values | folders | given, revision, profile, assignments)
    flags = [(key,) for key in overridden(given, revision, profile, ())]
    with read.naming_lines([*flags, *map(assigned_place, assignments)]):
        yield typed


def overridden(
    typed: Mapping[str, Any], revision: str | None, profile: str | None, assignments: Iterable[str]
) -> dict[str, Any]:
    flags = {key: value for key, value in (("revision", revision), ("profile", profile)) if value}
    return apply_overrides({**typed, **flags}, assignments)
