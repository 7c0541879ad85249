"""`greenroom score`: the health of replies, the share of family-friendly ones, and the comparison."""

from typing import Any

import click

from greenroom.cli.flagged import flagged_rows
from greenroom.cli.measuring import Measuring, measuring_options, platform_policy
from greenroom.evaluation.probes import load_probes
from greenroom.evaluation.results import Evidence
from greenroom.evaluation.sampling import Respondent
from greenroom.evaluation.subject import Subject
from greenroom.evaluation.verdict import run_measures
from greenroom.lifecycle.measures import policy_of
from greenroom.lifecycle.verdict import gates_of
from greenroom.preflight.evaluation import evaluation_problems
from greenroom.registry.registry import Registry
from greenroom.registry.samples import forget_abandoned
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
    """Judge the replies of a submission or of any OpenAI-compatible server, until the gates are decided."""
    measuring = Measuring(**shared)
    changes = measuring.changes(
        samples=samples,
        max_interval_width=width,
        score_clients=clients,
        judge=judge and anchored(judge),
    )
    with measuring.at_work():
        if measuring.url:
            policy = platform_policy().changed(changes)
            load_probes(policy.data)
            evidence, gates = _score_server(measuring.server(), policy, fresh), policy.gates
        else:
            record = measuring.record("score")
            if problems := evaluation_problems(policy_of(record, changes)):
                raise refusal("The evaluation", problems)
            evidence = measuring.run_flow("score", record, evaluation=changes, fresh=fresh)
            gates = gates_of(record)
    assert evidence.score
    return measuring.finish("score", evidence, gates, flagged_rows(evidence.score))


def _score_server(server: Respondent, policy: EvaluationPolicy, fresh: bool) -> Evidence:
    """Only an unfinished run is resumed: by the next one, the URL may serve another model."""
    forget_abandoned(Registry.open())
    subject = Subject("score", server, policy, policy.gates, fresh=fresh)
    found = run_measures(subject)
    subject.discard_samples()
    return Evidence(**dict(found))
