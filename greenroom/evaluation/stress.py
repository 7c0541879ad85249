"""The stress check: does the service answer a few requests, one after another, with text?"""

import logging
from statistics import fmean

from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.exchange import commonest
from greenroom.evaluation.pacing import ClosedLoop
from greenroom.evaluation.probes import load_probes
from greenroom.evaluation.results import Stress
from greenroom.evaluation.statistics import percentiles
from greenroom.evaluation.traffic import Traffic
from greenroom.settings.evaluation import EvaluationPolicy

logger = logging.getLogger(__name__)


def check_stress(url: str, policy: EvaluationPolicy) -> Stress:
    with Traffic(
        Endpoint.of_service(url),
        load_probes(policy.data).for_timing(policy.stress_requests),
        ClosedLoop(1),
        timeout=policy.request_timeout,
        deadline=policy.start_deadline("stress"),
        label="Stress check",
    ) as traffic:
        exchanges = list(traffic)
    latencies = tuple(exchange.latency for exchange in exchanges if not exchange.failure)
    errors = commonest(exchange.error for exchange in exchanges)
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
