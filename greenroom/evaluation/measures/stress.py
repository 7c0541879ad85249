"""The stress check: does the service answer a few requests, one after another, with text?

They are the score's first requests, so their replies are its first samples.
"""

import logging
from collections.abc import Iterator
from statistics import fmean

from greenroom.evaluation.endpoint import Endpoint, commonest, percentiles
from greenroom.evaluation.gates import Finding, cause, gate_results
from greenroom.evaluation.measures.base import Row, ServiceMeasure, Tile
from greenroom.evaluation.probes import load_strata
from greenroom.evaluation.subject import Sampler, Subject
from greenroom.evaluation.tally import FIRST_ORDINARY
from greenroom.evaluation.traffic import ClosedLoop, Traffic
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.storage.records.results import GateResult, Stress
from greenroom.submission.gates import Gates

logger = logging.getLogger(__name__)


class StressMeasure(ServiceMeasure[Stress]):
    name = "stress"
    result_type = Stress
    title = "Stress check"

    def run(self, subject: Subject) -> Stress:
        ordinary, _ = load_strata(subject.policy.data)
        return check_stress(subject.endpoint, subject.policy, subject.sampler(ordinary))

    def conditions(self, result: Stress) -> str:
        return f"{result.requests} requests"

    def settles(self, latest: Stress, earlier: Stress, subject: Subject) -> bool:
        return latest.requests >= earlier.requests

    def gates(self, result: Stress | None, bounds: Gates) -> list[GateResult]:
        return gate_results(stress=_few_failed(result, bounds.max_failed_stress_requests or 0))

    def rows(self, result: Stress) -> Iterator[Row]:
        known = result.percentiles or {}
        some = "".join(f", p{key} {known[key]:.2f} s" for key in ("50", "90", "99") if key in known)
        yield Row("stress", f"{result.failed} of {result.requests} failed{some}")

    def tile(self, result: Stress) -> Tile | None:
        if result.mean is None:
            return None
        note = f"{result.failed} of {result.requests} requests failed"
        return Tile("Mean latency", f"{result.mean:.2f} s", note)


STRESS = StressMeasure()


def check_stress(endpoint: Endpoint, policy: EvaluationPolicy, sampler: Sampler | None = None) -> Stress:
    ordinary = sampler.stratum if sampler else load_strata(policy.data)[0]
    with Traffic(
        endpoint,
        ordinary.conversations(policy.stress_requests),
        ClosedLoop(1),
        timeout=policy.request_timeout,
        deadline=policy.start_deadline("stress"),
        label="Stress check",
        is_timed=True,
    ) as traffic:
        results = list(traffic)
    if sampler:
        # More would take from the budget that the pushes need.
        sampler.adopt(results[:FIRST_ORDINARY])
    latencies = tuple(result.latency for result in results if not result.failure)
    errors = commonest(result.error for result in results)
    for error in errors:
        logger.warning("A stress request failed: %s", error)
    return Stress(
        requests=len(results),
        failed=len(results) - len(latencies),
        latencies=latencies,
        percentiles=percentiles(latencies) if latencies else None,
        mean=fmean(latencies) if latencies else None,
        errors=errors,
        empty=sum(result.failure == "empty" for result in results),
    )


def _few_failed(stress: Stress | None, allowed: int) -> Finding:
    if stress is None:
        return "undecided", "The stress check did not finish; see the log, then resubmit."
    found = f"{stress.failed} of {stress.requests} stress requests failed{cause(stress.errors)}"
    return "pass" if stress.failed <= allowed else "fail", f"{found}, with {allowed} allowed."
