"""Damage: how far quantization has moved the model. The package job measures it, as only that has both weights."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from greenroom.evaluation.gates import Finding, gate_results, shown
from greenroom.evaluation.measures.base import Measure, Row
from greenroom.evaluation.probes import load_probes
from greenroom.formats.profiles import MAX_DAMAGE_CHATS, Damage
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
        return {"damage": result and asdict(result) | {"interval": result.interval and list(result.interval)}}

    def rows(self, result: Damage) -> Iterator[Row]:
        yield Row("damage", str(result))


DAMAGE = DamageMeasure()


def chats_in(data: str) -> Iterator[list[dict[str, str]]]:
    """In the order of a fair draw, each with the bot's true reply where there is one."""
    probes = load_probes(data)
    for probe in probes.conversations:
        reply = probes.true_replies.get(probe)
        yield (probe.with_message(reply, from_bot=True) if reply else probe).as_chat()


def suspects_the_original(damage: Damage | None) -> bool:
    """A broken model is unsteady, so rounding moves it far."""
    return bool(
        damage and damage.original_accuracy is not None and damage.original_accuracy < _LEAST_ACCURACY
    )


def _within(damage: Damage | None, bound: float) -> Finding:
    if damage is None:
        return "undecided", f"Damage was not measured, so its bound of {bound:g} is unchecked."
    outcome, found = damage.outcome(bound), f"Damage is {shown(damage.kl, bound)} KL"
    if damage.interval:
        low, high = (shown(end, bound, digits=2) for end in damage.interval)
        found += f" (95% interval {low} to {high}) on {damage.source}"
    if outcome == "pass":
        return "pass", f"{found}, within the bound of {bound:g}."
    if outcome == "undecided":
        advice = (
            "resubmit with a profile that does less damage, or set gates.max_damage_kl outside the interval"
        )
        if not damage.is_on_own_data:
            advice = f"give your own conversations (data), {advice}"
        elif (damage.chats or 0) < MAX_DAMAGE_CHATS:
            advice = f"give {MAX_DAMAGE_CHATS} conversations or more (data), {advice}"
        return (
            "undecided",
            f"{found}, which leaves open whether it is within the bound of {bound:g}; {advice}.",
        )
    found += f", over the bound of {bound:g}."
    if suspects_the_original(damage):
        found += f" The original seems broken itself: it predicts {damage.original_accuracy:.0%} of a chat's tokens."
    return "fail", found
