"""What `profile` and `score` share: their options, what they measure, and how they end."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import click

from greenroom.cli.console import json_option, print_json, program
from greenroom.cli.hosting.connection import prefect_api
from greenroom.cli.interrupts import interrupt_once
from greenroom.cli.options import verbose_option
from greenroom.cli.outcome import STATUS_OF_VERDICT, error_in
from greenroom.cli.progress import showing_progress
from greenroom.cli.rows import Rows, champion_rows, print_gates, print_rows
from greenroom.digests import key_of
from greenroom.errors import BadInputError
from greenroom.evaluation.endpoint import Endpoint, key_in
from greenroom.evaluation.measures import OF_STAGE
from greenroom.evaluation.openai_server import with_model
from greenroom.evaluation.public import decision_fields, measure_fields, measure_rows
from greenroom.evaluation.results import Evidence
from greenroom.evaluation.sampling import Respondent
from greenroom.evaluation.subject import MeasuringStage
from greenroom.evaluation.verdict import decision_of, gates_of_measures
from greenroom.lifecycle.reaper import close_dead_runs
from greenroom.registry.platform import last_seen
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.registry.samples import SavedSamples
from greenroom.server_urls import checked_url
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.submission.gates import Gates
from greenroom.submission.overrides import apply_overrides

F = TypeVar("F", bound=Callable[..., Any])

_MAX_TOKENS = 64


@dataclass(frozen=True)
class Measuring:
    """The values of `measuring_options`."""

    submission_id: str | None
    url: str | None
    model: str | None
    max_tokens: int | None
    api_key_env: str | None
    data: Path | None
    assignments: tuple[str, ...]
    verbose: bool
    as_json: bool

    def __post_init__(self) -> None:
        if bool(self.submission_id) == bool(self.url):
            raise BadInputError("Give either a submission's ID, or a server's address with --url.")
        if not self.url and (self.model or self.max_tokens or self.api_key_env):
            raise BadInputError(
                "--model, --max-tokens and --api-key-env go with --url. A submission has its own."
            )

    def changes(self, **flags: object) -> dict[str, Any]:
        """To the evaluation settings, for this run."""
        flags["data"] = self.data and str(self.data.expanduser().absolute())
        assignments = [each.strip().removeprefix("evaluation.") for each in self.assignments]
        return apply_overrides({key: value for key, value in flags.items() if value is not None}, assignments)

    def endpoint(self) -> Endpoint:
        key = key_in(self.api_key_env) if self.api_key_env else None
        if self.api_key_env and not key:
            raise BadInputError("--api-key-env takes the name of an environment variable that holds the key.")
        endpoint = Endpoint(
            checked_url(self.url or ""), self.model, key, max_tokens=self.max_tokens or _MAX_TOKENS
        )
        return with_model(endpoint, how_to_name="--model", how_to_unlock="--api-key-env")

    def record(self, stage: str) -> Record:
        registry = Registry.open(create=False)
        close_dead_runs(registry, registry.get(self.submission_id or ""))
        record = registry.get(self.submission_id or "")
        record.refuse_blend(stage)
        if record.status != "deployed":
            raise BadInputError(
                f"{record.submission_id} is {record.status}, so it has no service to {stage}. "
                f"Try: {program()} {record.next_verb} {record.submission_id}"
            )
        return record

    @contextmanager
    def at_work(self) -> Iterator[None]:
        interrupt_once()
        with ExitStack() as stack:
            if self.url or not self.verbose:
                stack.enter_context(showing_progress())
            yield

    def run_flow(self, stage: Literal["profile", "score"], record: Record, **parameters: Any) -> Record:
        with prefect_api(verbose=self.verbose):
            from greenroom.flows.profile import profile
            from greenroom.flows.score import score

            flow: Any = profile if stage == "profile" else score
            outcome = flow(record.submission_id, **parameters, return_state=True).result(
                raise_on_failure=False
            )
        if error := error_in(outcome):
            raise error
        return Registry.open().get(record.submission_id)

    def finish(self, stage: MeasuringStage, evidence: Evidence, gates: Gates, more_rows: Rows = ()) -> int:
        """Prints the outcome, and returns the exit status, which follows this run's gates alone."""
        record = evidence if isinstance(evidence, Record) else None
        own = decision_of(gates_of_measures(OF_STAGE[stage], evidence, gates))
        # A server has earned no verdict by answering a sweep that has no bounds.
        if not record and [gate.gate for gate in own.gates] == ["load"]:
            own = decision_of([])
        decision = record.decision if record else own if own.gates else None
        if self.as_json:
            identity = {"submission_id": record.submission_id} if record else {"url": self.url}
            print_json(identity | measure_fields(evidence, OF_STAGE[stage]) | decision_fields(decision))
        else:
            print_rows([*measure_rows(evidence, OF_STAGE[stage]), *more_rows])
            print_gates(own.gates)
        if record and decision and not self.as_json:
            print_rows([("verdict", f"{decision.verdict}, from all the gates of {record.submission_id}")])
            print_rows(champion_rows(decision))
            print_gates(gate for gate in decision.gates if gate.outcome != "pass" and gate not in own.gates)
        return STATUS_OF_VERDICT[own.verdict]

    def server(self) -> Respondent:
        endpoint = self.endpoint()
        name = f"url:{key_of(endpoint.root, endpoint.model, endpoint.max_tokens)}"
        return Respondent(
            str(endpoint.model), endpoint, lambda probes: SavedSamples(Registry.open(), name, probes)
        )


def platform_policy() -> EvaluationPolicy:
    return last_seen(Registry.open(create=False)).settings.evaluation


def measuring_options(command: F) -> F:
    for option in (
        json_option,
        verbose_option,
        click.option(
            "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any evaluation setting."
        ),
        click.option(
            "--data",
            type=Path,
            metavar="FILE",
            help="Your own conversations, in place of the ordinary probes.",
        ),
        click.option(
            "--api-key-env", metavar="NAME", help="With --url: the variable that holds its API key."
        ),
        click.option(
            "--max-tokens",
            type=click.IntRange(1),
            help=f"With --url: a reply's limit.  [default: {_MAX_TOKENS}]",
        ),
        click.option("--model", help="With --url: the model to ask.  [default: its first]"),
        click.option("--url", help="In place of ID: an OpenAI-compatible server, with or without /v1."),
        click.argument("submission_id", metavar="[ID]", required=False),
    ):
        command = option(command)
    return command
