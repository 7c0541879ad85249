"""The load sweep: latency and throughput as the load grows."""

import logging
import math

from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.gates import too_many_failed
from greenroom.evaluation.levels import summarize_level
from greenroom.evaluation.pacing import ClosedLoop, OpenLoop, Pace
from greenroom.evaluation.probes import load_probes
from greenroom.evaluation.results import Level, Sweep
from greenroom.evaluation.statistics import throughput_at
from greenroom.evaluation.traffic import Traffic
from greenroom.evaluation.turns import taking_turns
from greenroom.settings.evaluation import EvaluationPolicy

logger = logging.getLogger(__name__)

_REFERENCE_LATENCY = 3.7
# The probes are the openings of chats, and far shorter than a served prompt.
_PROMPT_WORDS = 300


def sweep_load(
    endpoint: Endpoint, policy: EvaluationPolicy, *, is_warm: bool = False, seconds_at_a_rate: float = 0
) -> Sweep:
    """An open-loop level gets more requests than the policy's if it needs them to last `seconds_at_a_rate`."""
    with taking_turns("profile", endpoint, policy):
        profiler = _Profiler(endpoint, policy)
        if policy.warmup_requests and not is_warm:
            profiler.measure(ClosedLoop(1), policy.warmup_requests, "Warming up")
        closed = [
            profiler.level(
                ClosedLoop(clients), _whole_rounds(policy.sweep_requests, clients), f"{clients} at a time"
            )
            for clients in sorted(set(policy.sweep_clients))
        ]
        open_loop = [
            profiler.level(
                OpenLoop(rate),
                max(policy.sweep_requests, math.ceil(seconds_at_a_rate * rate)),
                f"{rate:g} a second",
            )
            for rate in sorted(set(policy.sweep_rates))
        ]
    # A server that sheds load answers the rest quickly, and would pass for one that carries all the clients.
    sound = [level for level in closed if not too_many_failed(level.failed, level.requests)]
    means = {each.batch_size: each.latency_mean for each in sound if each.batch_size and each.latency_mean}
    budget = policy.latency_budget
    return Sweep(
        levels=tuple(closed),
        open_loop=tuple(open_loop),
        throughput_3p7s=throughput_at(_REFERENCE_LATENCY, means),
        latency_budget=budget,
        throughput_at_budget=throughput_at(budget, means) if budget else None,
    )


def _whole_rounds(requests: int, clients: int) -> int:
    """In a last round that is not full, idle clients would pass for a lower throughput."""
    return clients * math.ceil(requests / clients)


class _Profiler:
    def __init__(self, endpoint: Endpoint, policy: EvaluationPolicy) -> None:
        self._endpoint = endpoint
        self._timeout = policy.request_timeout
        self._deadline = policy.start_deadline("profile")
        self._probes = load_probes(policy.data)
        default_words = 0 if policy.data else _PROMPT_WORDS
        self._words = default_words if policy.sweep_prompt_words is None else policy.sweep_prompt_words
        self._probes_used = policy.stress_requests

    def measure(self, pace: Pace, requests: int, label: str) -> Level:
        conversations = self._probes.for_timing(requests, skip=self._probes_used, words=self._words)
        self._probes_used += requests
        with Traffic(
            self._endpoint,
            conversations,
            pace,
            timeout=self._timeout,
            deadline=self._deadline,
            label=label,
            stream=True,
        ) as traffic:
            exchanges = list(traffic)
        return summarize_level(pace, exchanges, traffic.lag)

    def level(self, pace: Pace, requests: int, load: str) -> Level:
        level = self.measure(pace, requests, f"Load sweep, {load}")
        for error in level.errors:
            logger.warning("A request of the load sweep failed, at %s: %s", level.load, error)
        if level.client_bound:
            logger.warning(
                "At %s this client is the bottleneck, so the server may be faster than the figures say. "
                "Measure from a faster or less busy machine.",
                level.load,
            )
        return level
