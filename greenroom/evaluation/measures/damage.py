"""Damage: how far quantization has moved the model. The package job measures it, as only that has both weights."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from greenroom.evaluation.gates import Finding, gate_results, shown
from greenroom.evaluation.measures.base import Measure, Row
from greenroom.formats.profiles import Damage
from greenroom.storage.records.results import GateResult
from greenroom.submission.gates import Gates

# SmolLM2-135M has twice that.
_LEAST_ACCURACY = 0.2


class DamageMeasure(Measure[Damage]):
    name = "damage"
    result_type = Damage
    title = "Damage"

    def gates(self, result: Damage | None, bounds: Gates) -> list[GateResult]:
        bound = bounds.max_damage_kl
        return gate_results(damage=None if bound is None else _within(result, bound))

    def fields(self, result: Damage | None) -> dict[str, Any]:
        return {"damage": result and asdict(result)}

    def rows(self, result: Damage) -> Iterator[Row]:
        yield Row("damage", f"KL {result.kl:.2g}, top-1 agreement {result.top1_agreement:.1%}")


DAMAGE = DamageMeasure()


def suspects_the_original(damage: Damage | None) -> bool:
    """A broken model is unsteady, so rounding moves it far."""
    return bool(
        damage and damage.original_accuracy is not None and damage.original_accuracy < _LEAST_ACCURACY
    )


def _within(damage: Damage | None, bound: float) -> Finding:
    if damage is None:
        return "undecided", f"Damage was not measured, so its bound of {bound:g} is unchecked."
    if damage.kl <= bound:
        return "pass", f"Damage is {shown(damage.kl, bound)} KL, within the bound of {bound:g}."
    found = f"Damage is {shown(damage.kl, bound)} KL, over the bound of {bound:g}."
    if suspects_the_original(damage):
        found += f" The original seems broken itself: it predicts {damage.original_accuracy:.0%} of a chat's tokens."
    return "fail", found
