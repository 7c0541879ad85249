"""The gates. Each passes, fails or is undecided, and says why."""

from typing import Literal

from greenroom.evaluation.results import Comparison, GateResult, Level, Score, Stress, Sweep
from greenroom.quantization.profiles import MAX_DAMAGE_KL, Damage, Profile
from greenroom.submission.gates import Gates

_DEFAULTS = Gates(max_failed_stress_requests=0, min_family_friendly=0.6, max_champion_deficit=0.05)
_REQUESTS_PER_TOLERATED_FAILURE = 100

_Finding = tuple[Literal["pass", "fail", "undecided"], str]


def stress_gates(stress: Stress | None, gates: Gates) -> list[GateResult]:
    return _results(stress=_stress(stress, gates.over(_DEFAULTS).max_failed_stress_requests or 0))


def damage_gates(damage: Damage | None, profile: Profile, gates: Gates) -> list[GateResult]:
    if profile == "none":
        return []
    bound = MAX_DAMAGE_KL[profile] if gates.max_damage_kl is None else gates.max_damage_kl
    return _results(damage=_damage(damage, bound))


def profile_gates(sweep: Sweep | None, gates: Gates) -> list[GateResult]:
    return _results(
        latency=_latency(sweep, gates.max_latency_p90) if gates.max_latency_p90 else None,
        throughput=_throughput(sweep, gates.min_throughput) if gates.min_throughput else None,
    )


def score_gates(score: Score | None, gates: Gates) -> list[GateResult]:
    margin = champion_margin(gates)
    return _results(
        family_friendly=_family_friendly(score, friendly_floor(gates)),
        champion=_champion(score, score.comparison, margin)
        if score and score.comparison and margin < 1
        else None,
    )


def friendly_floor(gates: Gates) -> float:
    return gates.over(_DEFAULTS).min_family_friendly or 0


def champion_margin(gates: Gates) -> float:
    return gates.over(_DEFAULTS).max_champion_deficit or 0


def too_many_failed(failed: int, requests: int) -> bool:
    return failed * _REQUESTS_PER_TOLERATED_FAILURE > requests


def _results(**findings: _Finding | None) -> list[GateResult]:
    return [
        GateResult(gate=gate, outcome=found[0], reason=found[1]) for gate, found in findings.items() if found
    ]


def _stress(stress: Stress | None, allowed: int) -> _Finding:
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
    level = sweep.all_levels[0]
    if level.latency_p90 is None or too_many_failed(level.failed, level.requests):
        return _spoiled(level, "latency", "sweep_requests")
    found = f"Latency p90 is {_shown(level.latency_p90, bound)} s with {level.load}"
    if level.latency_p90 <= bound:
        return "pass", f"{found}, within the bound of {bound:g} s."
    return _missed(level, f"{found}, over the bound of {bound:g} s")


def _throughput(sweep: Sweep | None, floor: float) -> _Finding:
    if sweep is None:
        return (
            "undecided",
            f"The load sweep did not finish, so the floor of {floor:g} requests/s is unchecked.",
        )
    spoiled = [level for level in sweep.all_levels if too_many_failed(level.failed, level.requests)]
    sound = [level for level in sweep.all_levels if level not in spoiled]
    if spoiled and not any(level.throughput >= floor for level in sound):
        return _spoiled(spoiled[0], "throughput", "sweep_requests")
    best = max(sound, key=lambda level: level.throughput)
    found = f"Throughput peaks at {_shown(best.throughput, floor)} requests/s with {best.load}"
    if best.throughput >= floor:
        return "pass", f"{found}, clearing the floor of {floor:g}."
    return _missed(best, f"{found}, under the floor of {floor:g}")


def _missed(level: Level, found: str) -> _Finding:
    if level.client_bound:
        return "undecided", f"{found}, but the client was the bottleneck; profile from a less busy machine."
    return "fail", f"{found}."


def _family_friendly(score: Score | None, floor: float) -> _Finding:
    if score is None:
        return "undecided", f"Scoring did not finish, so the family-friendly floor of {floor:g} is unchecked."
    if score.interval is None or too_many_failed(score.failed, score.requests):
        return _spoiled(score, "the family-friendly score", "samples")
    low, high = score.interval
    found = (
        f"{score.friendly} of {score.samples} replies are family-friendly "
        f"(95% interval {_shown(low, floor, 2)} to {_shown(high, floor, 2)})"
    )
    if low >= floor:
        return "pass", f"{found}, clearing the floor of {floor:g}."
    if high < floor:
        return "fail", f"{found}, under the floor of {floor:g}."
    return "undecided", f"{found}, too near the floor of {floor:g} to tell; {_more_evidence(score)}."


def _champion(score: Score, comparison: Comparison, margin: float) -> _Finding:
    champion = f"the champion {comparison.champion}"
    if too_many_failed(comparison.failed, score.requests):
        failed = f"{comparison.failed} of {score.requests} requests to {champion} failed{_cause(comparison)}"
        return "undecided", f"{failed}, over the 1% allowed; fix that and score again."
    if comparison.interval is None or too_many_failed(score.failed, score.requests):
        return "undecided", f"Too many requests failed for a comparison with {champion}."
    low, high = comparison.interval
    found = (
        f"On {comparison.pairs} pairs of replies the score differs from that of {champion} by "
        f"{comparison.difference:+.2f} (95% interval {_shown(low, -margin, 2)} to {_shown(high, -margin, 2)})"
    )
    if low >= -margin:
        return "pass", f"{found}, so it is not lower by more than {margin:g}."
    if high < -margin:
        return "fail", f"{found}, so it is lower by more than {margin:g}."
    advice = f"{_more_evidence(score)}, or widen gates.max_champion_deficit"
    return "undecided", f"{found}, which leaves open whether it is lower by more than {margin:g}; {advice}."


def _more_evidence(score: Score) -> str:
    # Asking the same conversations again narrows the interval only so far.
    if score.samples >= 10 * score.conversations > 0:
        return f"score again on more than these {score.conversations} conversations (--data)"
    return "score again with more samples (--samples)"


def _spoiled(result: Level | Score, measure: str, budget: str) -> _Finding:
    # A small budget cannot tell one stray failure from a fault.
    stray = result.failed == 1 < result.requests
    advice = (
        f"run it again, or raise evaluation.{budget} to {_REQUESTS_PER_TOLERATED_FAILURE} so that one may fail"
        if stray
        else "fix that and run it again"
    )
    found = f"{result.failed} of {result.requests} requests for {measure} failed{_cause(result)}"
    return "undecided", f"{found}, over the 1% allowed; {advice}."


def _cause(result: Stress | Level | Score | Comparison) -> str:
    if not result.errors:
        return ""
    error = result.errors[0]
    return f" ({error})" if len(error) <= 120 else f" ({error[:117]}...)"


def _shown(value: float, bound: float, digits: int = 3) -> str:
    """Few digits, but enough to see on which side of the bound the value lies."""
    while True:
        rounded = float(f"{value:.{digits}g}")
        if (rounded < bound, rounded > bound) == (value < bound, value > bound):
            return f"{rounded:.15g}"
        digits += 1
