"""The fields that the measures and the verdict give the public record. Unknown values are null."""

from collections.abc import Iterable
from typing import Any

from greenroom.evaluation.champion import public_comparison
from greenroom.evaluation.measures import MEASURES, OF_A_SERVICE
from greenroom.evaluation.measures.base import Measure, Row
from greenroom.evaluation.measures.loss import LOSS
from greenroom.evaluation.results import Decision, Evidence, Results


def measure_fields(evidence: Evidence, measures: Iterable[Measure[Any]] = MEASURES) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for measure in measures:
        fields |= measure.fields(getattr(evidence, measure.name))
        if measure is LOSS:
            fields["champion_comparison"] = public_comparison(evidence)
    return fields


def earlier_fields(evidence: Evidence) -> dict[str, Any]:
    earlier = [
        {"measure": measure.name, "conditions": measure.conditions(result)}
        | (measure.fields(result) or {measure.name: result.model_dump(mode="json")})
        for entry in evidence.earlier
        for measure in OF_A_SERVICE
        if (result := getattr(entry, measure.name))
    ]
    return {"earlier_results": earlier}


def decision_fields(decision: Decision | None) -> dict[str, Any]:
    return {
        "verdict": decision and decision.verdict,
        "reasons": decision and [gate.reason for gate in decision.gates],
        "gate_results": decision and [gate.model_dump() for gate in decision.gates],
    }


def measure_rows(results: Results, measures: Iterable[Measure[Any]] = MEASURES) -> list[Row]:
    found = ((measure, getattr(results, measure.name)) for measure in dict.fromkeys(measures))
    return [row for measure, result in found if result for row in measure.rows(result)]
