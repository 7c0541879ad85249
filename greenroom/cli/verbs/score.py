"""`greenroom score`: the share of family-friendly replies."""

from functools import partial
from typing import Any

import click

from greenroom.cli.measures import flagged_rows, score_rows
from greenroom.cli.measuring import Measuring, measuring_options, platform_policy
from greenroom.digests import key_of
from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.gates import score_gates
from greenroom.evaluation.probes import load_probes
from greenroom.evaluation.public import score_fields
from greenroom.evaluation.results import Score
from greenroom.evaluation.sampling import Respondent
from greenroom.evaluation.score import score_replies
from greenroom.lifecycle.measures import policy_of
from greenroom.lifecycle.verdict import gates_of
from greenroom.preflight.evaluation import evaluation_problems
from greenroom.registry.registry import Registry
from greenroom.registry.samples import SavedSamples, forget_abandoned
from greenroom.schema import refusal
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.submission.location import anchored


@click.command("score")
@measuring_options
@click.option("--samples", type=int, help="The most replies to ask for.")
@click.option(
    "--width", type=float, help="Go on until the interval is this narrow; 0 spends the whole budget."
)
@click.option("--clients", type=int, help="Concurrent requests.")
@click.option("--judge", help="A Hub id, a folder, or a chat model's URL.")
@click.option("--fresh", is_flag=True, help="Discard the saved samples, and do not go on from them.")
def command(
    samples: int | None,
    width: float | None,
    clients: int | None,
    judge: str | None,
    fresh: bool,
    **shared: Any,
) -> int:
    """Judge the replies of a submission or of any OpenAI-compatible server, until the gate is decided."""
    measuring = Measuring(**shared)
    changes = measuring.changes(
        samples=samples,
        max_interval_width=width,
        score_clients=clients,
        judge=judge and anchored(judge),
    )
    with measuring.at_work():
        if measuring.url:
            record, policy = None, platform_policy().changed(changes)
            load_probes(policy.data)
            score, gates = _score_server(measuring.endpoint(), policy, fresh), policy.gates
        else:
            record = measuring.record("score")
            _refuse_bad_input(policy_of(record, changes))
            record = measuring.run_flow("score", record, evaluation=changes, fresh=fresh)
            assert record.score
            score, gates = record.score, gates_of(record)
    rows = [*score_rows(score), *flagged_rows(score)]
    return measuring.finish(record, score_fields(score), rows, score_gates(score, gates))


def _refuse_bad_input(policy: EvaluationPolicy) -> None:
    """A typing mistake must not cost the submission its score."""
    if problems := evaluation_problems(policy):
        raise refusal("The evaluation", problems)


def _score_server(endpoint: Endpoint, policy: EvaluationPolicy, fresh: bool) -> Score:
    """Only an unfinished run is resumed: by the next one, the URL may serve another model."""
    registry = Registry.open()
    forget_abandoned(registry)
    log_of = partial(
        SavedSamples, registry, f"url:{key_of(endpoint.root, endpoint.model, endpoint.max_tokens)}"
    )
    score = score_replies(
        Respondent(str(endpoint.model), endpoint, log_of), policy, policy.gates, fresh=fresh
    )
    log_of(score.probe_set).clear()
    return score
