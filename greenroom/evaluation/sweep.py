"""The load sweep: latency and throughput as the number of concurrent clients grows."""

import logging
from statistics import fmean

from greenroom.evaluation.client import Exchange, commonest_errors
from greenroom.evaluation.policy import EvaluationPolicy
from greenroom.evaluation.probes import builtin_probes
from greenroom.evaluation.results import Level, Sweep
from greenroom.evaluation.statistics import percentiles, throughput_at
from greenroom.evaluation.traffic import closed_loop

logger = logging.getLogger(__name__)

_REFERENCE_LATENCY = 3.7


def sweep_load(url: str, policy: EvaluationPolicy) -> Sweep:
    deadline = policy.start_deadline("profile")
    levels: list[Level] = []
    for clients in sorted(set(policy.sweep_clients)):
        used = policy.stress_requests + sum(level.requests for level in levels)
        with closed_loop(
            url,
            builtin_probes().for_timing(max(policy.sweep_requests, clients), skip=used),
            clients=clients,
            timeout=policy.request_timeout,
            deadline=deadline,
            label=f"Load sweep, {clients} at a time",
        ) as traffic:
            levels.append(_summarize(clients, list(traffic)))
        for error in levels[-1].errors:
            logger.warning("A request of the load sweep failed, %d at a time: %s", clients, error)
    means = {level.batch_size: level.latency_mean for level in levels if level.latency_mean is not None}
    return Sweep(levels=tuple(levels), throughput_3p7s=throughput_at(_REFERENCE_LATENCY, means))


def _summarize(clients: int, exchanges: list[Exchange]) -> Level:
    latencies = [exchange.latency for exchange in exchanges if not exchange.failure]
    seconds = max(exchange.ended for exchange in exchanges) - min(exchange.sent for exchange in exchanges)
    latency_at = percentiles(latencies) if latencies else {}
    return Level(
        batch_size=clients,
        throughput=len(latencies) / seconds,
        latency_mean=fmean(latencies) if latencies else None,
        latency_p50=latency_at.get("50"),
        latency_p90=latency_at.get("90"),
        requests=len(exchanges),
        failed=len(exchanges) - len(latencies),
        errors=commonest_errors(exchanges),
    )
