from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from greenroom.errors import GreenroomError
from greenroom.flows.runtime import duty
from greenroom.processes import Process
from greenroom.registry.record import Run
from tests.support.records import pending

IN_ANOTHER_POD = {"submit": Run(flow_run_id="run", process=Process(host="another-pod", pid=1, started=0))}


@pytest.mark.parametrize(("successor", "status"), [({}, "failed"), (IN_ANOTHER_POD, "pending")])
def test_a_drained_run_leaves_the_submission_to_a_successor_that_has_begun(
    registry, monkeypatch, successor, status
):
    monkeypatch.setattr(duty, "open_registry", lambda: registry)
    monkeypatch.setattr(duty, "logging_to_run", nullcontext)
    monkeypatch.setattr(duty.flow_runs, "current", lambda: SimpleNamespace(id="run"))
    monkeypatch.setattr(duty.flow_runs, "label", lambda *_: None)
    submission_id = pending(registry).submission_id
    with pytest.raises(GreenroomError, match="stopped"), duty.on_duty(submission_id, "submit") as record:
        registry.set(submission_id, runs=record.runs | successor)
        raise GreenroomError("stopped")
    record = registry.get(submission_id)
    assert (record.status, record.runs) == (status, successor)
