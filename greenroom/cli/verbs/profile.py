"""`greenroom profile`: latency and throughput under load."""

from typing import Any

import click

from greenroom.cli.measuring import Measuring, measuring_options, platform_policy
from greenroom.errors import GreenroomError
from greenroom.evaluation.probes import load_probes
from greenroom.evaluation.results import Evidence
from greenroom.evaluation.subject import Subject
from greenroom.evaluation.verdict import run_measures
from greenroom.lifecycle.measures import policy_of
from greenroom.lifecycle.verdict import gates_of
from greenroom.settings.evaluation import EvaluationPolicy

# The pipeline's default budget is for a laptop's engine, and too small to measure anything else.
_FEWEST_REQUESTS_TO_A_URL = 20
_FEWEST_SECONDS_AT_A_RATE = 10


@click.command("profile")
@measuring_options
@click.option("--clients", metavar="N,N...", help="Concurrent clients at each closed-loop level.")
@click.option("--rate", metavar="R,R...", help="Requests a second at each open-loop level.")
@click.option("--requests", type=int, help="Requests at each level.")
@click.option(
    "--latency-budget", type=float, metavar="SECONDS", help="Give the throughput at this latency too."
)
def command(
    clients: str | None, rate: str | None, requests: int | None, latency_budget: float | None, **shared: Any
) -> int:
    """Measure latency and throughput under load, of a submission or of any OpenAI-compatible server."""
    measuring = Measuring(**shared)
    changes = measuring.changes(
        sweep_clients=_listed(clients),
        sweep_rates=_listed(rate),
        sweep_requests=requests,
        latency_budget=latency_budget,
    )
    with measuring.at_work():
        if measuring.url:
            policy = _policy_for_a_url(changes)
            load_probes(policy.data)
            seconds = 0 if "sweep_requests" in changes else _FEWEST_SECONDS_AT_A_RATE
            subject = Subject("profile", measuring.server(), policy, policy.gates, seconds_at_a_rate=seconds)
            evidence, gates = Evidence(**dict(run_measures(subject))), policy.gates
        else:
            record = measuring.record("profile")
            load_probes(policy_of(record, changes).data)
            evidence, gates = measuring.run_flow("profile", record, evaluation=changes), gates_of(record)
    status, sweep = measuring.finish("profile", evidence, gates), evidence.sweep
    assert sweep
    if not status and all(level.failed == level.requests for level in sweep.all_levels):
        raise GreenroomError(f"No request was answered with a reply: {sweep.all_levels[0].errors[0]}")
    return status


def _listed(numbers: str | None) -> list[str] | None:
    return None if numbers is None else numbers.replace(",", " ").split()


def _policy_for_a_url(changes: dict[str, Any]) -> EvaluationPolicy:
    only_open_loop: dict[str, Any] = {"sweep_clients": []} if changes.get("sweep_rates") else {}
    policy = platform_policy().changed(only_open_loop | changes)
    requests = max(policy.sweep_requests, _FEWEST_REQUESTS_TO_A_URL)
    return policy.changed({"sweep_requests": requests} | changes)
