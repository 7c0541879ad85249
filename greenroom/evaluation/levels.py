"""The figures of one level of the load sweep."""

from collections.abc import Sequence
from statistics import fmean

from greenroom.evaluation.exchange import Exchange, commonest
from greenroom.evaluation.pacing import ClosedLoop, OpenLoop, Pace
from greenroom.evaluation.results import Level
from greenroom.evaluation.statistics import percentiles

# An idle loop's timer is late by a millisecond or two.
_HARMLESS_LAG_SECONDS = 0.005
_HARMLESS_SHARE_OF_A_WAIT = 0.03


def summarize_level(pace: Pace, exchanges: Sequence[Exchange], client_lag: float) -> Level:
    answered = [(exchange, exchange.answer) for exchange in exchanges if exchange.answer]
    latencies = [exchange.latency for exchange, _ in answered]
    ttfts = [answer.first_token_at - each.sent for each, answer in answered if answer.first_token_at]
    gaps = [answer.inter_token for _, answer in answered if answer.inter_token is not None]
    latency_at, ttft_at = (percentiles(values) if values else {} for values in (latencies, ttfts))
    shortest_wait = _mean(ttfts) or _mean(latencies) or float("inf")
    return Level(
        batch_size=pace.clients if isinstance(pace, ClosedLoop) else None,
        rate=pace.rate if isinstance(pace, OpenLoop) else None,
        throughput=len(answered) / _seconds_under_load(pace, exchanges),
        latency_mean=_mean(latencies),
        latency_p50=latency_at.get("50"),
        latency_p90=latency_at.get("90"),
        ttft_mean=_mean(ttfts),
        ttft_p50=ttft_at.get("50"),
        ttft_p90=ttft_at.get("90"),
        inter_token_mean=_mean(gaps),
        requests=len(exchanges),
        failed=len(exchanges) - len(answered),
        errors=commonest(exchange.error for exchange in exchanges),
        client_bound=client_lag > max(_HARMLESS_LAG_SECONDS, _HARMLESS_SHARE_OF_A_WAIT * shortest_wait),
    )


def _seconds_under_load(pace: Pace, exchanges: Sequence[Exchange]) -> float:
    first_end, last_end = min(each.ended for each in exchanges), max(each.ended for each in exchanges)
    if isinstance(pace, OpenLoop):
        # Answers that come as fast as the requests did keep up with the rate, however late each is.
        gap_between_answers = (last_end - first_end) / max(1, len(exchanges) - 1)
        return len(exchanges) * max(1 / pace.rate, gap_between_answers)
    # The clients start one after another, and that time is ours, not the server's.
    return last_end - max(each.sent for each in exchanges if each.sent < first_end)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
