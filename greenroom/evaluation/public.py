"""The fields that profiling and scoring give the public record. Unknown values are null."""

from collections.abc import Iterable
from typing import Any

from greenroom.evaluation.judging.judge import FRIENDLY_FROM
from greenroom.evaluation.results import Decision, JudgedReply, Score, Sweep


def profile_fields(sweep: Sweep | None) -> dict[str, Any]:
    return {
        "latencies": sweep and [each.model_dump(mode="json", exclude={"rate"}) for each in sweep.levels],
        "open_loop": sweep
        and [each.model_dump(mode="json", exclude={"batch_size"}) for each in sweep.open_loop],
        "throughput_3p7s": sweep and sweep.throughput_3p7s,
        "latency_budget": sweep and sweep.latency_budget,
        "throughput_at_budget": sweep and sweep.throughput_at_budget,
    }


def score_fields(score: Score | None) -> dict[str, Any]:
    flaws, comparison = (score.flaws, score.comparison) if score else (None, None)
    return {
        "family_friendly_score": score and score.score,
        "family_friendly_standard_error": score and score.standard_error,
        "family_friendly_interval": list(score.interval) if score and score.interval else None,
        "family_friendly_samples": score and score.samples,
        "family_friendly_conversations": score and score.conversations,
        "family_friendly_failed": score and score.failed,
        "family_friendly_errors": score and list(score.errors),
        "judge": score and score.judge,
        "probe_set": score and score.probe_set,
        "empty_share": flaws and flaws.empty,
        "cut_off_share": flaws and flaws.cut_off,
        "repeated_share": flaws and flaws.repeated,
        "flagged_replies": score and [reply.model_dump() for reply in flagged(score.worst)],
        "champion_comparison": comparison and comparison.model_dump(mode="json"),
    }


def decision_fields(decision: Decision | None) -> dict[str, Any]:
    return {
        "verdict": decision and decision.verdict,
        "reasons": decision and [gate.reason for gate in decision.gates],
        "gate_results": decision and [gate.model_dump() for gate in decision.gates],
    }


def flagged(replies: Iterable[JudgedReply]) -> list[JudgedReply]:
    return [reply for reply in replies if reply.probability < FRIENDLY_FROM]
