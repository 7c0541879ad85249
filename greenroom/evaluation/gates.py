"""What the measures' gates share: their default bounds, a sequential test, and how they word what they find."""

import math
from dataclasses import dataclass

from greenroom.storage.records.results import GateResult, Interval, Outcome
from greenroom.submission.gates import Gates

DEFAULT_FLOOR = 0.6
REQUESTS_PER_TOLERATED_FAILURE = 100
# Preference tuning changes more than a model's sureness, so a smaller rise of the loss rejects nothing.
MAX_LOSS_RISE = 0.1

_NARROWEST_MARGIN, _WIDEST_MARGIN = 0.05, 0.5
_SAMPLES_FOR_THE_NARROWEST = 5000

Finding = tuple[Outcome, str]


@dataclass(frozen=True)
class SequentialTest:
    """Wald's test of whether a share is as that of a sound model, or of a bad one.

    However often it is looked at, a model at `bad` or beyond ever passes with a chance of at most `false_pass`,
    and one at `sound` or beyond ever fails with a chance of at most `false_fail`. One in between may do either.
    """

    sound: float
    bad: float
    false_pass: float
    false_fail: float

    def outcome(self, count: float, of: int) -> Outcome:
        """A trial may count in part. The ratio of likelihoods is convex in it, so the same bounds hold."""
        for_sound = count * math.log(self.sound / self.bad)
        for_sound += (of - count) * math.log((1 - self.sound) / (1 - self.bad))
        if for_sound >= -math.log(self.false_pass):
            return "pass"
        return "fail" if for_sound <= math.log(self.false_fail) else "undecided"


def friendly_floor(gates: Gates) -> float:
    return DEFAULT_FLOOR if gates.min_family_friendly is None else gates.min_family_friendly


def champion_margin(gates: Gates, samples: int) -> float:
    """Unless it is set, one that a challenger as good as the champion clears well within the budget."""
    if gates.max_champion_deficit is not None:
        return gates.max_champion_deficit
    margin = _NARROWEST_MARGIN * math.sqrt(_SAMPLES_FOR_THE_NARROWEST / samples)
    return round(min(max(margin, _NARROWEST_MARGIN), _WIDEST_MARGIN), 3)


def has_champion_gates(gates: Gates) -> bool:
    return gates.max_champion_deficit != 1


def too_many_failed(failed: int, requests: int) -> bool:
    return failed * REQUESTS_PER_TOLERATED_FAILURE > requests


def gate_results(**findings: Finding | None) -> list[GateResult]:
    return [
        GateResult(gate=gate, outcome=found[0], reason=found[1]) for gate, found in findings.items() if found
    ]


def any_failed(results: list[GateResult]) -> bool:
    return any(result.outcome == "fail" for result in results)


def cause(errors: tuple[str, ...]) -> str:
    return f" ({shortened(errors[0])})" if errors else ""


def shortened(text: str, most: int = 120) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def shown(value: float, bound: float, digits: int = 3) -> str:
    """Few digits, but enough to see on which side of the bound the value lies."""
    while True:
        rounded = float(f"{value:.{digits}g}")
        if (rounded < bound, rounded > bound) == (value < bound, value > bound):
            return f"{rounded:.15g}"
        digits += 1


def interval_text(interval: Interval, sign: str = "") -> str:
    return f"95% interval {interval[0]:{sign}z.2f} to {interval[1]:{sign}z.2f}"
