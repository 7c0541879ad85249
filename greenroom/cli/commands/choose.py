"""`choose`: race checkpoints and settings, and submit the winner."""

import importlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from greenroom.cli import options
from greenroom.cli.console import (
    STATUS_OF_VERDICT,
    error_in,
    json_option,
    print_json,
    print_result,
    print_rows,
    print_table,
    print_text,
)
from greenroom.cli.hosting.connection import prefect_api, standing_url, use_hub_token
from greenroom.cli.progress import showing_progress
from greenroom.cli.summary import print_summary
from greenroom.errors import BadInputError, GreenroomError
from greenroom.formats.schema import UserInput, folded_key, parse
from greenroom.formats.units import format_bytes, format_seconds
from greenroom.formats.yaml import load_yaml
from greenroom.pipeline.choosing.table import headline, public_choice, table_of
from greenroom.pipeline.lifecycle.measures import with_stored_files
from greenroom.pipeline.public_record import gateway_url
from greenroom.storage.registry.choices import Choice, list_choices
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import Registry
from greenroom.submission.names import anchored
from greenroom.submission.submission import Submission, assigned_place
from greenroom.system.processes import interrupt_once


class _Listed(UserInput):
    """The keys of a file that a submission does not have."""

    models: tuple[str, ...] = ()
    vary: dict[str, Any] = {}  # noqa: RUF012


@click.command("choose")
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@options.file_option
@click.option(
    "--subfolder", metavar="PATTERN", help="The folder in each repo, or several, as 'checkpoint-*'."
)
@click.option(
    "--vary", multiple=True, metavar="KEY=A,B", help="Values to try, as profile=s0,q4. May be repeated."
)
@click.option("--dry-run", is_flag=True, help="Check and list the candidates, with an estimate.")
@options.settings_options
@options.run_options
@json_option
def choose_command(
    models: tuple[str, ...],
    vary: tuple[str, ...],
    dry_run: bool,
    refresh: bool,
    no_wait: bool,
    verbose: bool,
    as_json: bool,
    **described: Any,
) -> int:
    """Race the MODELs, their checkpoints and their settings, and submit the winner."""
    parameters = _parameters(models, vary, **described)
    if no_wait and not standing_url():
        raise BadInputError(options.NO_WORKER)
    interrupt_once()
    with ExitStack() as stack:
        if not verbose:
            stack.enter_context(showing_progress())
        if dry_run:
            return _dry_run(parameters, as_json)
        stack.enter_context(prefect_api(verbose=verbose, meanwhile=_import_preflight))
        if no_wait:
            return _schedule(parameters | {"refresh": refresh}, as_json)
        choice, error = _run(parameters | {"refresh": refresh})
    registry = Registry.open()
    winner = registry.get(choice.submission_id) if choice.submission_id else None
    if as_json:
        print_json(public_choice(choice, winner))
    else:
        if winner:
            print_summary(winner, show_error=False)
        print_text(f"\n{headline(choice)}\n")
        _print_candidates(choice)
        print_rows([("page", f"{gateway_url(registry)}/choices/{choice.id}")])
    if error:
        raise error
    return STATUS_OF_VERDICT[winner.verdict or "inconclusive"] if winner else STATUS_OF_VERDICT["reject"]


def _import_preflight() -> None:
    """It takes seconds, which are free while the embedded server starts."""
    if not standing_url():
        importlib.import_module("greenroom.pipeline.preflight.check")


def _parameters(models: Sequence[str], vary: Sequence[str], file: Any, **described: Any) -> dict[str, Any]:
    """Of the flow. The command's models and values take the place of the file's."""
    if not (models or file):
        raise BadInputError(
            "Name the models (Hub ids, Hub URLs or folders), or a file that lists them with -f."
        )
    with options.typed_submission(models[0] if models else None, file, **described) as typed:
        typed = {folded_key(key): value for key, value in typed.items() if value is not None}
        listed = parse(
            _Listed, {key: typed.pop(key) for key in _Listed.model_fields if key in typed}, "The file"
        )
        folder = file.parent if file else Path()
        named = [anchored(model) for model in models] or [anchored(model, folder) for model in listed.models]
        if not (named or typed.get("model_repo")):
            raise BadInputError(f"{file} names no model. List them as in `models: [our-org/a, our-org/b]`.")
        named = named or [typed["model_repo"]]
        first = with_stored_files(Submission.from_typed(typed | {"model_repo": named[0]}))
    # What the first model's URL says holds for that model alone.
    own = {"model_repo", *({"revision", "subfolder"} - typed.keys())}
    shared = first.model_dump(mode="json", exclude_none=True, exclude=own)
    varied = _varied(listed.vary.items(), folder) | _varied(map(_key_and_values, vary), Path())
    return shared | {"models": named, "vary": varied}


def _key_and_values(assignment: str) -> tuple[str, Any]:
    """Values that have commas of their own are given as one YAML list."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not (key and equals):
        raise BadInputError(f"--vary {assignment!r} should read KEY=A,B, as profile=s0,q4.")
    return key, load_yaml(text, f"--vary {key}") if text.startswith("[") else text


def _varied(typed: Iterable[tuple[str, Any]], folder: Path) -> dict[str, list[Any]]:
    """A file may nest its keys, as it does those of a submission. A worker has another current folder."""
    varied: dict[str, list[Any]] = {}
    for name, values in typed:
        key = ".".join(map(str, assigned_place(name)))
        if isinstance(values, dict):
            varied |= _varied(((f"{key}.{inner}", each) for inner, each in values.items()), folder)
            continue
        if isinstance(values, str):
            values = [value.strip() for value in values.split(",")]
        elif not isinstance(values, list):
            values = [] if values is None else [values]
        if key == "reward_model":
            values = [anchored(value, folder) if isinstance(value, str) else value for value in values]
        varied.setdefault(key, []).extend(values)
    return varied


def _dry_run(parameters: Mapping[str, Any], as_json: bool) -> int:
    from greenroom.pipeline.choosing.candidates import check_candidates, list_candidates
    from greenroom.pipeline.preflight.check import check_submission

    registry = Registry.open(create=False)
    use_hub_token(seen := last_seen(registry))
    shared = {key: value for key, value in parameters.items() if key not in _Listed.model_fields}
    choice = Choice(candidates=list_candidates(parameters["models"], parameters["vary"], shared))
    check_candidates(choice.candidates, seen.settings, lambda each: check_submission(each, seen.settings))
    estimate = _estimate(choice, registry)
    if as_json:
        print_json(public_choice(choice, None) | {"estimate": estimate})
    else:
        _print_candidates(choice)
        print_text(" ".join(_in_words(estimate)))
    return 0 if estimate["builds"] else STATUS_OF_VERDICT["reject"]


def _estimate(choice: Choice, registry: Registry) -> dict[str, Any]:
    """The time is that of the latest whole submission's stages, which may be of a model of another size."""
    sound = [each for each in choice.candidates if each.findings]
    builds = [each.findings for each in {each.work_key: each for each in sound}.values() if each.findings]
    services = len({each.service_key for each in sound})
    whole = [
        each for each in registry.records("deployed", "inactive") if each.stage("profile") and each.artifact
    ]
    seconds = None
    if whole and builds:
        took = {stage.name: stage.seconds for stage in max(whole, key=lambda each: each.timestamp).stages}
        again = {"package": len(builds) - 1, "deploy": services, "score": 1}
        seconds = sum(spent * (1 + again.get(name, 0)) for name, spent in took.items())
    return {
        "builds": len(builds),
        "services": services,
        "download_bytes": sum(each.source_bytes for each in builds),
        "store_bytes": sum(each.estimate.artifact_bytes for each in builds if each.estimate),
        "seconds": seconds,
    }


def _in_words(estimate: Mapping[str, Any]) -> Iterator[str]:
    if not estimate["builds"]:
        yield "No candidate can be submitted."
        return
    yield (
        f"Weights to build: {estimate['builds']}. Services to start before the winner's: {estimate['services']}. "
        f"It will download up to {format_bytes(estimate['download_bytes'])}, and store about "
        f"{format_bytes(estimate['store_bytes'])}."
    )
    if estimate["seconds"]:
        yield f"At the pace of the latest submission, that takes about {format_seconds(estimate['seconds'])}."


def _print_candidates(choice: Choice) -> None:
    """The reasons are too long for a column."""
    header, *rows = table_of(choice)
    print_table([title.upper() for title in header[:-1]], [row[:-1] for row in rows])
    click.echo()
    print_rows((row[0], row[-1]) for row in rows)
    print_rows(("note", note) for note in choice.notes)


def _run(parameters: dict[str, Any]) -> tuple[Choice, GreenroomError | None]:
    from greenroom.cli.hosting.cancellation import obeying_cancel
    from greenroom.flows.choose import choose

    with obeying_cancel(Registry.open()):
        state = choose(**parameters, return_state=True)
    error, run_id = error_in(state.result(raise_on_failure=False)), str(state.state_details.flow_run_id)
    choice = next((each for each in list_choices(Registry.open()) if each.flow_run_id == run_id), None)
    if choice is None:
        raise error or GreenroomError(f"The run ended as {state.name}: {state.message}")
    return choice, error


def _schedule(parameters: dict[str, Any], as_json: bool) -> int:
    from greenroom.flows.runtime.registration import schedule

    if (run := schedule("choose", parameters)) is None:
        raise BadInputError(options.NO_WORKER)
    text = f"The Prefect run {run.id} will choose. Follow it at {gateway_url(Registry.open())}/choices"
    print_result({"flow_run_id": str(run.id)}, text, as_json)
    return 0
