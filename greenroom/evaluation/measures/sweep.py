"""The load sweep: latency and throughput as the load grows."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from markupsafe import Markup

from greenroom.evaluation.endpoint import Endpoint, RequestResult, commonest, percentiles
from greenroom.evaluation.faults import Reply
from greenroom.evaluation.gates import Finding, cause, gate_results, shown, too_many_failed
from greenroom.evaluation.measures.base import Row, ServiceMeasure
from greenroom.evaluation.measures.health import counted, in_words, read_under_load
from greenroom.evaluation.probes import load_probes
from greenroom.evaluation.subject import Subject
from greenroom.evaluation.traffic import ClosedLoop, OpenLoop, Pace, Traffic
from greenroom.formats.charts import Line, line_chart
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.storage.records.results import GateResult, Level, Sweep
from greenroom.submission.gates import Gates

logger = logging.getLogger(__name__)

_REFERENCE_LATENCY = 3.7
# The probes are the openings of chats, and far shorter than a served prompt.
_PROMPT_WORDS = 300
# An idle loop's timer is late by a millisecond or two.
_HARMLESS_LAG_SECONDS = 0.005
_HARMLESS_SHARE_OF_A_WAIT = 0.03
_COLUMNS = ("load", "req/s", "mean", "p50", "p90", "TTFT", "token", "failed")
_CHART_LINES = {"mean": "latency_mean", "p90": "latency_p90", "first token": "ttft_mean"}


class SweepMeasure(ServiceMeasure[Sweep]):
    name = "sweep"
    result_type = Sweep
    title = "Latency against load"
    legend = 'TTFT is the mean time to the first token, and "token" the mean time between tokens.'
    if_missing = "It has not been profiled."
    private_gates = ("health_under_load",)

    def run(self, subject: Subject) -> Sweep:
        replies: list[Reply] = []
        sweep = sweep_load(
            subject.endpoint,
            subject.policy,
            is_warm=subject.is_warm,
            seconds_at_a_rate=subject.seconds_at_a_rate,
            on_reply=replies.append,
        )
        # Only now, since reading them takes the cores that were being timed.
        if replies and subject.endpoint.is_service and subject.gates.health is not False:
            read, faults = read_under_load(subject, replies)
            return sweep.model_copy(update={"replies": read, "faults": faults})
        return sweep

    def conditions(self, result: Sweep) -> str:
        loads = ", ".join(f"{level.requests} requests with {level.load}" for level in result.all_levels)
        return f"{loads}, of {result.prompts or 'the probes'}"

    def settles(self, latest: Sweep, earlier: Sweep, subject: Subject) -> bool:
        """Timings follow the machine and its other work, so the same load may be measured anew. Replies do not."""
        requests = {level.load: level.requests for level in latest.all_levels}
        is_as_heavy = all(requests.get(level.load, 0) >= level.requests for level in earlier.all_levels)
        return is_as_heavy and earlier.prompts in (latest.prompts, None) and not _broken(earlier)

    def gates(self, result: Sweep | None, bounds: Gates) -> list[GateResult]:
        return gate_results(
            load=_all_answered(result),
            health_under_load=_broken(result) if result else None,
            latency=_latency(result, bounds.max_latency_p90) if bounds.max_latency_p90 else None,
            throughput=_throughput(result, bounds.min_throughput) if bounds.min_throughput else None,
        )

    def fields(self, result: Sweep | None) -> dict[str, Any]:
        sweep = result
        return {
            "latencies": sweep and [each.model_dump(mode="json", exclude={"rate"}) for each in sweep.levels],
            "open_loop": sweep
            and [each.model_dump(mode="json", exclude={"batch_size"}) for each in sweep.open_loop],
            "throughput_3p7s": sweep and sweep.throughput_3p7s,
            "latency_budget": sweep and sweep.latency_budget,
            "throughput_at_budget": sweep and sweep.throughput_at_budget,
        }

    def rows(self, result: Sweep) -> Iterator[Row]:
        yield Row("profile", [_COLUMNS, *map(_cells, result.all_levels)])
        if result.replies:
            yield Row("", counted(result.replies, result.faults))
        if result.throughput_3p7s is not None:
            yield Row("", f"{result.throughput_3p7s:g} requests/s at a mean latency of 3.7 s.")
        if (budget := result.latency_budget) and result.throughput_at_budget is None:
            yield Row("", f"The latency budget of {budget:g} s lies outside the measured range.")
        elif budget:
            yield Row(
                "", f"{result.throughput_at_budget:g} requests/s at the latency budget of {budget:g} s."
            )
        for level in result.all_levels:
            if level.client_bound:
                yield Row("", f"At {level.load} the measuring client was the bottleneck.")
            if level.errors:
                yield Row("", f"At {level.load}: {level.errors[0]}", is_private=True)

    def brief_rows(self, result: Sweep, other: Sweep | None) -> Iterator[tuple[str, str]]:
        for level in result.all_levels:
            yield level.load, f"{level.throughput:.2f} requests/s, p90 {_duration(level.latency_p90)}"
        if result.throughput_3p7s:
            yield "throughput_3p7s", f"{result.throughput_3p7s:g}"

    def charts(self, result: Sweep, bounds: Gates) -> list[Markup]:
        return [_latency_chart(levels) for levels in (result.levels, result.open_loop) if levels]


SWEEP = SweepMeasure()


def sweep_load(
    endpoint: Endpoint,
    policy: EvaluationPolicy,
    *,
    is_warm: bool = False,
    seconds_at_a_rate: float = 0,
    on_reply: Callable[[Reply], None] = lambda reply: None,
) -> Sweep:
    profiler = _Profiler(endpoint, policy, on_reply)
    if policy.warmup_requests and not is_warm:
        profiler.measure(ClosedLoop(1), policy.warmup_requests, "Warming up")
        profiler.only_thoughts = 0
    closed, open_loop = [], []
    for clients in sorted(set(policy.sweep_clients)):
        requests = _whole_rounds(policy.sweep_requests, clients)
        closed.append(profiler.level(ClosedLoop(clients), requests, f"{clients} at a time"))
    for rate in sorted(set(policy.sweep_rates)):
        requests = max(policy.sweep_requests, math.ceil(seconds_at_a_rate * rate))
        open_loop.append(profiler.level(OpenLoop(rate), requests, f"{rate:g} a second"))
    if profiler.only_thoughts:
        logger.warning(
            "The limit of tokens ended %d answers while the model was still thinking, so their timings are "
            "those of its thoughts. To time whole replies, raise --max-tokens.",
            profiler.only_thoughts,
        )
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
        prompts=profiler.prompts,
    )


def throughput_at(latency: float, mean_latency_by_clients: dict[int, float]) -> float | None:
    """Requests a second at the load where the mean latency first reaches `latency`; None if it never does."""
    for (fewer, before), (more, after) in pairwise(sorted(mean_latency_by_clients.items())):
        if min(before, after) <= latency <= max(before, after):
            way = (latency - before) / (after - before) if after != before else 0
            return round((fewer + way * (more - fewer)) / latency, 2)
    return None


def _whole_rounds(requests: int, clients: int) -> int:
    """In a last round that is not full, idle clients would pass for a lower throughput."""
    return clients * math.ceil(requests / clients)


class _Profiler:
    def __init__(
        self, endpoint: Endpoint, policy: EvaluationPolicy, on_reply: Callable[[Reply], None]
    ) -> None:
        self._endpoint = endpoint
        self._on_reply = on_reply
        self._timeout = policy.request_timeout
        self._deadline = policy.start_deadline("profile")
        self._probes = load_probes(policy.data)
        default_words = 0 if policy.data else _PROMPT_WORDS
        self._words = default_words if policy.sweep_prompt_words is None else policy.sweep_prompt_words
        self._probes_used = 0
        self.prompts = self._probes.name + f" at {self._words} words" * bool(self._words)
        self.only_thoughts = 0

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
            is_timed=True,
        ) as traffic:
            results = list(traffic)
        for each in results:
            if each.answer and each.answer.reply:
                self._on_reply(Reply(conversations[each.index], each.answer.reply))
        self.only_thoughts += sum(bool(each.answer and not each.answer.reply) for each in results)
        return summarize_level(pace, results, traffic.lag)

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


def summarize_level(pace: Pace, results: Sequence[RequestResult], client_lag: float) -> Level:
    answered = [(each, each.answer) for each in results if each.answer]
    latencies = [each.latency for each, _ in answered]
    ttfts = [answer.first_token_at - each.sent for each, answer in answered if answer.first_token_at]
    gaps = [answer.inter_token for _, answer in answered if answer.inter_token is not None]
    latency_at, ttft_at = (percentiles(values) if values else {} for values in (latencies, ttfts))
    shortest_wait = _mean(ttfts) or _mean(latencies) or float("inf")
    return Level(
        batch_size=pace.clients if isinstance(pace, ClosedLoop) else None,
        rate=pace.rate if isinstance(pace, OpenLoop) else None,
        throughput=len(answered) / _seconds_under_load(pace, results),
        latency_mean=_mean(latencies),
        latency_p50=latency_at.get("50"),
        latency_p90=latency_at.get("90"),
        ttft_mean=_mean(ttfts),
        ttft_p50=ttft_at.get("50"),
        ttft_p90=ttft_at.get("90"),
        inter_token_mean=_mean(gaps),
        requests=len(results),
        failed=len(results) - len(answered),
        errors=commonest(each.error for each in results),
        client_bound=client_lag > max(_HARMLESS_LAG_SECONDS, _HARMLESS_SHARE_OF_A_WAIT * shortest_wait),
    )


def _seconds_under_load(pace: Pace, results: Sequence[RequestResult]) -> float:
    first_end, last_end = min(each.ended for each in results), max(each.ended for each in results)
    if isinstance(pace, OpenLoop):
        # Answers that come as fast as the requests did keep up with the rate, however late each is.
        gap_between_answers = (last_end - first_end) / max(1, len(results) - 1)
        return len(results) * max(1 / pace.rate, gap_between_answers)
    # The clients start one after another, and that time is ours, not the server's.
    return last_end - max(each.sent for each in results if each.sent < first_end)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None


def _all_answered(sweep: Sweep | None) -> Finding:
    if sweep is None:
        return "undecided", "The load sweep has not finished; profile it again."
    requests = sum(level.requests for level in sweep.all_levels)
    if not (failing := [level for level in sweep.all_levels if level.failed]):
        return "pass", f"All {requests} requests of the load sweep were answered."
    found = f"{sum(level.failed for level in failing)} of {requests} requests of the load sweep failed"
    first = f"first with {failing[0].load}{cause(failing[0].errors)}"
    return "undecided", f"{found}, {first}; fix that and profile it again."


def _broken(sweep: Sweep) -> Finding | None:
    """So few replies can show that a model is broken, but not that it is sound."""
    if failed := [fault for fault in sweep.faults if fault.outcome == "fail"]:
        return "fail", " ".join(["Its replies to the load sweep's chats are broken.", *map(in_words, failed)])
    return None


def _latency(sweep: Sweep | None, bound: float) -> Finding:
    if sweep is None:
        return "undecided", f"The load sweep did not finish, so the p90 bound of {bound:g} s is unchecked."
    level = sweep.all_levels[0]
    if level.latency_p90 is None or too_many_failed(level.failed, level.requests):
        return _spoiled(level, "latency")
    found = f"Latency p90 is {shown(level.latency_p90, bound)} s with {level.load}"
    if level.latency_p90 <= bound:
        return "pass", f"{found}, within the bound of {bound:g} s."
    return _missed(level, f"{found}, over the bound of {bound:g} s")


def _throughput(sweep: Sweep | None, floor: float) -> Finding:
    if sweep is None:
        unchecked = f"the floor of {floor:g} requests/s is unchecked"
        return "undecided", f"The load sweep did not finish, so {unchecked}."
    unsound = [level for level in sweep.all_levels if too_many_failed(level.failed, level.requests)]
    sound = [level for level in sweep.all_levels if level not in unsound]
    if unsound and not any(level.throughput >= floor for level in sound):
        return _spoiled(unsound[0], "throughput")
    best = max(sound, key=lambda level: level.throughput)
    found = f"Throughput peaks at {shown(best.throughput, floor)} requests/s with {best.load}"
    if best.throughput >= floor:
        return "pass", f"{found}, clearing the floor of {floor:g}."
    return _missed(best, f"{found}, under the floor of {floor:g}")


def _spoiled(level: Level, figure: str) -> Finding:
    found = f"{level.failed} of {level.requests} requests for {figure} failed{cause(level.errors)}"
    return "undecided", f"{found}, over the 1% allowed; fix that and run it again."


def _missed(level: Level, found: str) -> Finding:
    if level.client_bound:
        return "undecided", f"{found}, but the client was the bottleneck; profile from a less busy machine."
    return "fail", f"{found}."


def _cells(level: Level) -> tuple[str, ...]:
    times = level.latency_mean, level.latency_p50, level.latency_p90, level.ttft_mean, level.inter_token_mean
    return level.load, f"{level.throughput:.2f}", *map(_duration, times), f"{level.failed}/{level.requests}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _latency_chart(levels: Sequence[Level]) -> Markup:
    lines = []
    for label, field in _CHART_LINES.items():
        points = [(each.rate or each.batch_size or 0, y) for each in levels if (y := getattr(each, field))]
        if points:
            lines.append(Line(label, points))
    load = "requests a second" if levels[0].rate else "concurrent clients"
    return line_chart("Latency against load", lines, x_label=load, y_label="seconds")
