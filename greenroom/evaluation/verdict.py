"""From measures to a verdict: running a stage's, keeping their evidence, deciding on it, and showing it."""

import fcntl
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from greenroom.evaluation.champion import against_champion, public_comparison
from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.gates import any_failed
from greenroom.evaluation.measures import OF_STAGE, all_measures, service_measures
from greenroom.evaluation.measures.base import Measure, Row, ServiceMeasure
from greenroom.evaluation.measures.loss import LOSS
from greenroom.evaluation.subject import MeasuringStage, Subject
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.storage.records.results import Decision, EarlierResult, Evidence, GateResult, Results
from greenroom.submission.gates import Gates
from greenroom.system.home import home, make_folder

logger = logging.getLogger(__name__)

_AWAITED = "another measurement on this machine to end"


def run_measures(subject: Subject, measures: Sequence[ServiceMeasure[Any]] | None = None) -> Results:
    """By default, those of its stage."""
    found, is_rejected = Results(), False
    with measurement_lock(subject.stage, subject.endpoint, subject.policy), subject:
        for measure in measures or OF_STAGE[subject.stage]:
            if result := measure.run(subject):
                found = found.with_result(measure.name, result)
                is_rejected |= any_failed(measure.gates(result, subject.gates))
            if is_rejected and subject.stop_at_reject and not measure.finds_only_symptoms:
                break
    return found


@contextmanager
def measurement_lock(stage: MeasuringStage, endpoint: Endpoint, policy: EvaluationPolicy) -> Iterator[None]:
    """Scores may run together, and a sweep runs alone. The lock goes with its process, however that ends."""
    if stage == "stress" or not endpoint.is_on_this_machine:
        yield
        return
    deadline, is_told = policy.start_deadline(stage), False
    with (make_folder(home()) / "measuring.lock").open("a+") as file:
        while True:
            try:
                fcntl.flock(file, (fcntl.LOCK_EX if stage == "profile" else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not is_told:
                    logger.info("Waiting for %s", _AWAITED)
                is_told = True
                time.sleep(deadline.next_wait(_AWAITED))
        yield


def added(evidence: Evidence, found: Results, subject: Subject) -> dict[str, Any]:
    """The fields of `evidence`, with what a run has found.

    An earlier result goes only if the new one settles it, or repeats it and it had found nothing bad.
    """
    earlier = list(evidence.earlier)
    for measure in service_measures():
        if (latest := measure.result_in(found)) is None:
            continue
        if before := measure.result_in(evidence):
            is_own = not any(each.is_own and measure.result_in(each) for each in earlier)
            earlier.append(EarlierResult(is_own=is_own).with_result(measure.name, before))
        earlier = [each for each in earlier if not _gives_way(measure, each, latest, subject)]
        evidence = evidence.with_result(measure.name, latest)
    return {name: getattr(evidence, name) for name in Results.model_fields} | {"earlier": tuple(earlier)}


def _gives_way(measure: ServiceMeasure[Any], entry: EarlierResult, latest: Any, subject: Subject) -> bool:
    if (result := measure.result_in(entry)) is None:
        return False
    is_repeated = measure.conditions(latest) == measure.conditions(result)
    found = against_champion(Evidence(earlier=(entry,)))
    is_bad = any_failed(measure.gates(result, subject.gates)) or (found and found.outcome == "worse")
    return (is_repeated and not is_bad) or measure.settles(latest, result, subject)


def decide(evidence: Evidence, gates: Gates) -> Decision:
    """Of an earlier result, what failed still counts, and of the submission's own also what is undecided."""
    standing = [
        gate.model_copy(update={"reason": f"Earlier, on {measure.conditions(result)}: {gate.reason}"})
        for entry, measure, result in _earlier_results(evidence)
        for gate in measure.gates(result, gates)
        if gate.outcome == "fail" or (gate.outcome == "undecided" and entry.is_own)
    ]
    decision = decision_of(gates_of_measures(all_measures(), evidence, gates, standing))
    return decision.model_copy(update={"against_champion": against_champion(evidence)})


def _earlier_results(evidence: Evidence) -> Iterator[tuple[EarlierResult, ServiceMeasure[Any], Any]]:
    for entry in evidence.earlier:
        for measure in service_measures():
            if result := measure.result_in(entry):
                yield entry, measure, result


def gates_of_measures(
    measures: Iterable[Measure[Any]], results: Results, gates: Gates, others: Sequence[GateResult] = ()
) -> list[GateResult]:
    """After a gate has failed, a measure that was not run is not missed."""
    every = {measure: measure.gates(measure.result_in(results), gates) for measure in measures}
    is_rejected = any_failed([*others, *(gate for own in every.values() for gate in own)])
    counted = (own for measure, own in every.items() if measure.result_in(results) or not is_rejected)
    return [*(gate for own in counted for gate in own), *others]


def decision_of(results: Sequence[GateResult]) -> Decision:
    """Any gate that fails rejects; else any that is undecided is inconclusive; else it ships."""
    outcomes = {result.outcome for result in results}
    if "fail" in outcomes:
        return Decision(verdict="reject", gates=tuple(results))
    return Decision(verdict="inconclusive" if "undecided" in outcomes else "ship", gates=tuple(results))


def measure_fields(evidence: Evidence, measures: Sequence[Measure[Any]] = ()) -> dict[str, Any]:
    """By default, of all measures."""
    fields: dict[str, Any] = {}
    for measure in measures or all_measures():
        fields |= measure.fields(measure.result_in(evidence))
        if measure is LOSS:
            fields["champion_comparison"] = public_comparison(evidence)
    return fields


def earlier_fields(evidence: Evidence) -> dict[str, Any]:
    earlier = [
        {"measure": measure.name, "conditions": measure.conditions(result)}
        | (measure.fields(result) or {measure.name: result.model_dump(mode="json")})
        for _, measure, result in _earlier_results(evidence)
    ]
    return {"earlier_results": earlier}


def decision_fields(decision: Decision | None) -> dict[str, Any]:
    return {
        "verdict": decision and decision.verdict,
        "reasons": decision and [gate.reason for gate in decision.gates],
        "gate_results": decision and [gate.model_dump() for gate in decision.gates],
    }


def measure_rows(results: Results, measures: Sequence[Measure[Any]] = ()) -> list[Row]:
    """By default, of all measures."""
    found = {measure: measure.result_in(results) for measure in measures or all_measures()}
    return [row for measure, result in found.items() if result for row in measure.rows(result)]
