"""The stress check: does the service answer a few requests, one after another, with text?"""

import logging
from statistics import fmean

from greenroom.evaluation.client import commonest_errors
from greenroom.evaluation.policy import EvaluationPolicy
from greenroom.evaluation.probes import builtin_probes
from greenroom.evaluation.results import Stress
from greenroom.evaluation.statistics import percentiles
from greenroom.evaluation.traffic import closed_loop

logger = logging.getLogger(__name__)


def check_stress(url: str, policy: EvaluationPolicy) -> Stress:
    with closed_loop(
        url,
        builtin_probes().for_timing(policy.stress_requests),
        clients=1,
        timeout=policy.request_timeout,
        deadline=policy.start_deadline("stress"),
        label="Stress check",
    ) as traffic:
        exchanges = list(traffic)
    latencies = tuple(exchange.latency for exchange in exchanges if not exchange.failure)
    errors = commonest_errors(exchanges)
    for error in errors:
        logger.warning("A stress request failed: %s", error)
    return Stress(
        requests=len(exchanges),
        failed=len(exchanges) - len(latencies),
        latencies=latencies,
        percentiles=percentiles(latencies) if latencies else None,
        mean=fmean(latencies) if latencies else None,
        errors=errors,
    )
