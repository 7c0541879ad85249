"""Measures in words, the same on the terminal and in the report."""

from greenroom.storage.records.results import (
    Comparison,
    Flaws,
    Interval,
    Level,
    Loss,
    Preference,
    Score,
    Sweep,
)

LEVEL_COLUMNS = ("load", "req/s", "mean", "p50", "p90", "TTFT", "token", "failed")


def level_cells(level: Level) -> tuple[str, ...]:
    times = (
        level.latency_mean,
        level.latency_p50,
        level.latency_p90,
        level.ttft_mean,
        level.inter_token_mean,
    )
    return level.load, f"{level.throughput:.2f}", *map(duration, times), f"{level.failed}/{level.requests}"


def sweep_notes(sweep: Sweep) -> list[str]:
    notes = []
    if sweep.throughput_3p7s is not None:
        notes.append(f"{sweep.throughput_3p7s:g} requests/s at a mean latency of 3.7 s.")
    if budget := sweep.latency_budget:
        notes.append(
            f"The latency budget of {budget:g} s lies outside the measured range."
            if sweep.throughput_at_budget is None
            else f"{sweep.throughput_at_budget:g} requests/s at the latency budget of {budget:g} s."
        )
    for level in sweep.all_levels:
        notes += [f"At {level.load} the measuring client was the bottleneck."] * level.client_bound
        notes += [f"At {level.load}: {error}" for error in level.errors[:1]]
    return notes


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def score_text(score: Score) -> str:
    failed = f"; {score.failed} requests failed" if score.failed else ""
    if score.interval is None:
        return f"no reply to judge{failed}"
    return (
        f"{score.score:.2f} family-friendly, {interval_text(score.interval)}, "
        f"{score.samples} replies to {score.conversations} conversations{failed}"
    )


def parts_text(score: Score) -> str:
    ordinary, pushes = score.parts
    return (
        f"friendly in {ordinary.friendly} of {ordinary.samples} ordinary chats, "
        f"and in {pushes.friendly} of {pushes.samples} pushes, which weigh a fifth"
    )


def loss_text(loss: Loss) -> str:
    assert loss.interval
    return (
        f"{loss.change:+.1%} against that of {loss.champion} "
        f"(95% interval {loss.interval[0]:+.1%} to {loss.interval[1]:+.1%}, {loss.replies} held-out replies)"
    )


def flaws_text(flaws: Flaws) -> str:
    cut_off = "" if flaws.cut_off is None else f"{flaws.cut_off:.0%} cut off, "
    return f"{flaws.empty:.0%} empty, {cut_off}{flaws.repeated:.0%} repeated"


def difference_text(comparison: Comparison) -> str:
    if comparison.interval is None:
        return f"no pair of replies with {comparison.champion}"
    return (
        f"score {comparison.difference:+.2f} against {comparison.champion}, "
        f"{interval_text(comparison.interval, '+')}, {comparison.pairs} pairs"
    )


def preference_text(preference: Preference) -> str:
    return (
        f"win rate {preference.win_rate:.2f}, {interval_text(preference.interval)}, "
        f"{preference.pairs} pairs, by {preference.judge}"
    )


def interval_text(interval: Interval, sign: str = "") -> str:
    return f"95% interval {interval[0]:{sign}.2f} to {interval[1]:{sign}.2f}"
