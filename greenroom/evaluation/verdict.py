"""The gates, and the verdict that follows from them."""

from typing import Literal

from greenroom.evaluation.results import Decision, GateResult, Level, Score, Stress, Sweep
from greenroom.quantization.profiles import MAX_DAMAGE_KL, Damage, Profile
from greenroom.submission.gates import Gates

DEFAULT_MAX_FAILED_STRESS_REQUESTS = 0
DEFAULT_MIN_FAMILY_FRIENDLY = 0.6
_REQUESTS_PER_TOLERATED_FAILURE = 100

_Finding = tuple[Literal["pass", "fail", "undecided"], str]


def decide(
    *,
    gates: Gates,
    profile: Profile,
    damage: Damage | None,
    stress: Stress | None,
    sweep: Sweep | None,
    score: Score | None,
) -> Decision:
    """Any gate that fails rejects; else any that is undecided is inconclusive; else it ships."""
    findings = {
        "stress": _stress(stress, _or(gates.max_failed_stress_requests, DEFAULT_MAX_FAILED_STRESS_REQUESTS))
    }
    if profile != "none":
        findings["damage"] = _damage(damage, _or(gates.max_damage_kl, MAX_DAMAGE_KL[profile]))
    if gates.max_latency_p90 is not None:
        findings["latency"] = _latency(sweep, gates.max_latency_p90)
    if gates.min_throughput is not None:
        findings["throughput"] = _throughput(sweep, gates.min_throughput)
    findings["family_friendly"] = family_friendly_gate(score, gates)

    outcomes = {outcome for outcome, _ in findings.values()}
    return Decision(
        verdict="reject" if "fail" in outcomes else "inconclusive" if "undecided" in outcomes else "ship",
        gates=tuple(
            GateResult(gate=gate, outcome=outcome, reason=why) for gate, (outcome, why) in findings.items()
        ),
    )


def _or(given: float | None, default: float) -> float:
    return default if given is None else given


def _stress(stress: Stress | None, allowed: float) -> _Finding:
    if stress is None:
        return "undecided", "The stress check did not finish; see the log, then resubmit."
    found = f"{stress.failed} of {stress.requests} stress requests failed{_cause(stress)}, with {allowed} allowed."
    return "pass" if stress.failed <= allowed else "fail", found


def _damage(damage: Damage | None, bound: float) -> _Finding:
    if damage is None:
        return "undecided", f"Damage was not measured, so its bound of {bound:g} is unchecked."
    if damage.kl <= bound:
        return "pass", f"Damage is {_shown(damage.kl, bound)} KL, within the bound of {bound:g}."
    return "fail", f"Damage is {_shown(damage.kl, bound)} KL, over the bound of {bound:g}."


def _latency(sweep: Sweep | None, bound: float) -> _Finding:
    if sweep is None:
        return "undecided", f"The load sweep did not finish, so the p90 bound of {bound:g} s is unchecked."
    level = min(sweep.levels, key=lambda level: level.batch_size)
    if level.latency_p90 is None or too_many_failed(level.failed, level.requests):
        return _spoiled(level, level.requests, "latency", "sweep_requests")
    found = f"Latency p90 is {_shown(level.latency_p90, bound)} s with {_clients(level)}"
    if level.latency_p90 <= bound:
        return "pass", f"{found}, within the bound of {bound:g} s."
    return "fail", f"{found}, over the bound of {bound:g} s."


def _throughput(sweep: Sweep | None, floor: float) -> _Finding:
    if sweep is None:
        return (
            "undecided",
            f"The load sweep did not finish, so the floor of {floor:g} requests/s is unchecked.",
        )
    spoiled = [level for level in sweep.levels if too_many_failed(level.failed, level.requests)]
    sound = [level for level in sweep.levels if level not in spoiled]
    if spoiled and not any(level.throughput >= floor for level in sound):
        return _spoiled(spoiled[0], spoiled[0].requests, "throughput", "sweep_requests")
    best = max(sound, key=lambda level: level.throughput)
    found = f"Throughput peaks at {_shown(best.throughput, floor)} requests/s with {_clients(best)}"
    if best.throughput >= floor:
        return "pass", f"{found}, clearing the floor of {floor:g}."
    return "fail", f"{found}, under the floor of {floor:g}."


def family_friendly_gate(score: Score | None, gates: Gates) -> _Finding:
    floor = _or(gates.min_family_friendly, DEFAULT_MIN_FAMILY_FRIENDLY)
    if score is None:
        return "undecided", f"Scoring did not finish, so the family-friendly floor of {floor:g} is unchecked."
    requests = score.samples + score.failed
    if score.interval is None or too_many_failed(score.failed, requests):
        return _spoiled(score, requests, "the family-friendly score", "samples")
    low, high = score.interval
    found = (
        f"{score.friendly} of {score.samples} replies are family-friendly "
        f"(95% interval {_shown(low, floor, 2)} to {_shown(high, floor, 2)})"
    )
    if low >= floor:
        return "pass", f"{found}, clearing the floor of {floor:g}."
    if high < floor:
        return "fail", f"{found}, under the floor of {floor:g}."
    return "undecided", f"{found}, too near the floor of {floor:g} to tell; raise evaluation.samples."


def too_many_failed(failed: int, requests: int) -> bool:
    return failed * _REQUESTS_PER_TOLERATED_FAILURE > requests


def _spoiled(result: Level | Score, requests: int, measure: str, budget: str) -> _Finding:
    # A small budget cannot tell one stray failure from a fault.
    stray = result.failed == 1 < requests
    advice = (
        f"resubmit, or raise evaluation.{budget} to {_REQUESTS_PER_TOLERATED_FAILURE} so that one may fail"
        if stray
        else "fix that and resubmit"
    )
    found = f"{result.failed} of {requests} requests for {measure} failed{_cause(result)}"
    return "undecided", f"{found}, over the 1% allowed; {advice}."


def _cause(result: Stress | Level | Score) -> str:
    if not result.errors:
        return ""
    error = result.errors[0]
    return f" ({error})" if len(error) <= 80 else f" ({error[:77]}...)"


def _clients(level: Level) -> str:
    return "1 client" if level.batch_size == 1 else f"{level.batch_size} clients"


def _shown(value: float, bound: float, digits: int = 3) -> str:
    """Few digits, but enough to see on which side of the bound the value lies."""
    while True:
        rounded = float(f"{value:.{digits}g}")
        if (rounded < bound, rounded > bound) == (value < bound, value > bound):
            return f"{rounded:.15g}"
        digits += 1
