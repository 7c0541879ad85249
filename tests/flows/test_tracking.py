import asyncio
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import Mock
from uuid import uuid4

import httpx
import pytest
from prefect import states
from prefect.concurrency import _leases
from prefect.settings import PREFECT_API_URL, temporary_settings

from greenroom.errors import GreenroomError, TransientError
from greenroom.flows.runtime import flow_runs, lost_runs, registration, tracking
from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.lifecycle.reaper import RunMonitor, reap
from greenroom.serving.server import address_of, bind
from greenroom.settings import Settings
from greenroom.storage.records.record import Run
from greenroom.system.processes import Process
from tests.support.platform import eventually
from tests.support.records import dead_process, deployed, pending

IN_ANOTHER_POD = {"submit": Run(flow_run_id="run", process=Process(host="another-pod", pid=1, started=0))}


@pytest.fixture(autouse=True)
def _without_prefect(registry, monkeypatch):
    monkeypatch.setattr(tracking, "open_registry", lambda: registry)
    monkeypatch.setattr(tracking, "logging_to_run", nullcontext)
    monkeypatch.setattr(flow_runs, "current", lambda: SimpleNamespace(id="run"))
    monkeypatch.setattr(flow_runs, "label", lambda *_: None)
    monkeypatch.setattr(flow_runs, "take_back_abandoned", lambda: None)


@pytest.mark.parametrize(("successor", "status"), [({}, "failed"), (IN_ANOTHER_POD, "pending")])
def test_a_drained_run_leaves_the_submission_to_a_successor_that_has_begun(registry, successor, status):
    submission_id = pending(registry).submission_id
    with (
        pytest.raises(GreenroomError, match="stopped"),
        tracking.track_run(submission_id, "submit") as record,
    ):
        registry.set(submission_id, runs=record.runs | successor)
        raise GreenroomError("stopped")
    record = registry.get(submission_id)
    assert (record.status, record.runs) == (status, successor)


def test_a_run_that_cannot_record_its_failure_stays_for_the_reaper_and_tells_both_causes(
    registry, monkeypatch
):
    monkeypatch.setattr(tracking.runs, "abort", Mock(side_effect=TransientError("It is locked.")))
    submission_id = pending(registry).submission_id
    with (
        pytest.raises(TransientError, match=r"No room\..*It is locked"),
        tracking.track_run(submission_id, "submit"),
    ):
        raise GreenroomError("No room.")
    assert list(registry.get(submission_id).runs) == ["submit"]


@pytest.mark.parametrize(
    ("state", "error", "is_worth_retrying"),
    [
        (
            states.Failed(message="Flow run encountered an exception: TransientError: It is locked."),
            "Its submit run could not record its end. It is locked.",
            True,
        ),
        (states.Cancelled(), "Its submit run was cancelled.", False),
        (states.Running(), "Its submit run was killed, or its machine was lost.", True),
    ],
    ids=["locked-out", "cancelled", "killed"],
)
def test_the_reaper_records_the_cause_that_prefect_knows(
    registry, monkeypatch, state, error, is_worth_retrying
):
    client = SimpleNamespace(read_flow_run=lambda _: SimpleNamespace(state=state))
    monkeypatch.setattr(lost_runs, "get_client", lambda **_: nullcontext(client))
    monkeypatch.setattr(flow_runs, "mark_crashed", Mock())
    run = Run(flow_run_id=str(uuid4()), process=dead_process())
    submission_id = registry.set(pending(registry).submission_id, runs={"submit": run}).submission_id

    lost_runs.reconcile(registry, Settings())

    record = registry.get(submission_id)
    assert (record.status, record.error, record.is_worth_retrying) == ("failed", error, is_worth_retrying)


def test_a_run_that_is_cancelled_before_it_begins_is_closed_unasked(registry, monkeypatch):
    cancelled, waiting = (pending(registry, flow_run_id=str(uuid4())) for _ in range(2))
    known = {cancelled.flow_run_id: states.Cancelled(), waiting.flow_run_id: states.Scheduled()}
    client = SimpleNamespace(read_flow_run=lambda run: SimpleNamespace(state=known[str(run)]))
    monkeypatch.setattr(lost_runs, "get_client", lambda **_: nullcontext(client))
    monkeypatch.setattr(lost_runs, "_SECONDS_BETWEEN_LOOKS", 0.01)
    with lost_runs.closing_unstarted_runs(registry):
        error = eventually(lambda: registry.get(cancelled.submission_id).error, 30)
    assert error == "Its run was cancelled before it began."
    assert registry.get(waiting.submission_id).status == "pending"


def test_only_runs_that_lived_until_the_workers_stop_are_said_to_have_stopped_with_it(registry, monkeypatch):
    client = SimpleNamespace(read_flow_run=lambda _: SimpleNamespace(state=states.Crashed()))
    monkeypatch.setattr(lost_runs, "get_client", lambda **_: nullcontext(client))
    monkeypatch.setattr(flow_runs, "mark_crashed", Mock())
    lost, live, starting = (pending(registry, flow_run_id=str(uuid4())) for _ in range(3))
    for record in (lost, live):
        run = Run(flow_run_id=record.flow_run_id, process=dead_process())
        registry.set(record.submission_id, runs={"submit": run})
    monitor = lost_runs.WorkerStopMonitor()
    with monkeypatch.context() as before:
        before.setattr(lost_runs, "_with_a_process", lambda: {live.flow_run_id, starting.flow_run_id})
        monitor.note_live_runs()

    lost_runs.reconcile(registry, Settings(), monitor)

    errors = [registry.get(record.submission_id).error for record in (lost, live, starting)]
    assert ["stopped with its worker" in error for error in errors] == [False, True, True]


@pytest.mark.slow
def test_a_lease_that_cannot_be_renewed_is_an_outage(registry, monkeypatch):
    """By Prefect's own means of keeping a deployment's slot, with no server at its address."""
    monkeypatch.setattr(_leases, "_RENEWAL_MAX_ATTEMPTS", 1)
    submission_id, has_begun = pending(registry).submission_id, threading.Event()
    renew = _leases._lease_renewal_loop
    monkeypatch.setattr(_leases, "_lease_renewal_loop", lambda *given: has_begun.wait(30) and renew(*given))
    with (
        absent_server(),
        pytest.raises(asyncio.CancelledError),
        _leases.maintain_concurrency_lease(uuid4(), 300, raise_on_lease_renewal_failure=True),
        tracking.track_run(submission_id, "submit"),
    ):
        has_begun.set()
        eventually(lambda: False, 60)
    record = registry.get(submission_id)
    assert (record.status, record.is_worth_retrying, "was away" in record.error) == ("failed", True, True)


def test_so_is_any_call_that_prefects_server_does_not_take_but_not_another_servers(registry):
    ours, another = (pending(registry).submission_id for _ in range(2))
    with absent_server():
        with pytest.raises(httpx.ConnectError), tracking.track_run(ours, "submit"):
            lost_runs.PrefectRunMonitor().why_never_started(str(uuid4()))
        with pytest.raises(httpx.ConnectError), tracking.track_run(another, "submit"):
            raise httpx.ConnectError("refused", request=httpx.Request("GET", "http://127.0.0.1/chat"))
    assert [registry.get(name).is_worth_retrying for name in (ours, another)] == [True, False]


@contextmanager
def absent_server():
    with (
        bind("127.0.0.1", 0) as refusing,
        temporary_settings({PREFECT_API_URL: f"{address_of(refusing)}/api"}),
    ):
        yield


def test_a_transaction_that_a_signal_left_open_does_not_hold_up_the_clean_up(registry, monkeypatch):
    def interrupted_on_entering():
        transaction = registry.database.writing()
        transaction.__enter__()
        raise KeyboardInterrupt

    monkeypatch.setattr(flow_runs, "is_cancelled", lambda: True)
    submission_id = pending(registry).submission_id
    with pytest.raises(KeyboardInterrupt), tracking.track_run(submission_id, "submit"):
        interrupted_on_entering()
    assert registry.get(submission_id).error == "The run was cancelled."


def measured_by_a_linked_run(registry):
    submission_id = pending(registry).submission_id
    with tracking.track_run(submission_id, "submit"):
        registry.update(submission_id, lambda record: record.moved_to("deployed", by="a test", why="to see"))
        runs.mark_scheduled(registry, submission_id, "score", str(uuid4()))
    return submission_id


def test_submit_keeps_the_verdict_while_it_waits_and_notices_a_measure_that_is_killed(registry, monkeypatch):
    monkeypatch.setattr(tracking, "PrefectRunMonitor", RunMonitor)
    submission_id = measured_by_a_linked_run(registry)
    registry.update(submission_id, lambda record: record.with_run("score", Run(process=dead_process())))

    tracking.await_measures(submission_id)

    record = registry.get(submission_id)
    assert (list(record.runs), record.verdict, "killed" in record.error) == (["verdict"], None, True)


def test_prefect_hears_of_a_killed_measure_that_submit_has_noticed(registry, monkeypatch):
    """Or its run would stay Running, and keep its slot: the reaper no longer finds it on the record."""
    monkeypatch.setattr(tracking, "PrefectRunMonitor", RunMonitor)
    monkeypatch.setattr(flow_runs, "mark_crashed", Mock())
    submission_id, run_id = measured_by_a_linked_run(registry), uuid4()
    killed = Run(flow_run_id=str(run_id), process=dead_process())
    registry.update(submission_id, lambda record: record.with_run("score", killed))

    tracking.await_measures(submission_id)

    assert [call.args[0] for call in flow_runs.mark_crashed.call_args_list] == [run_id]


def test_submit_goes_on_waiting_while_prefect_is_away(registry, monkeypatch):
    asked = Mock(side_effect=[httpx.ConnectError("refused"), "Its run was deleted."])
    monkeypatch.setattr(lost_runs.PrefectRunMonitor, "why_never_started", asked)
    submission_id = measured_by_a_linked_run(registry)

    tracking.await_measures(submission_id)

    assert (asked.call_count, list(registry.get(submission_id).runs)) == (2, ["verdict"])


@pytest.mark.parametrize("how", ["stopped", "killed"])
def test_without_its_submit_run_a_submission_stays_and_its_last_measure_decides(registry, monkeypatch, how):
    submission_id = measured_by_a_linked_run(registry)
    if how == "stopped":
        monkeypatch.setattr(tracking, "close_dead_runs", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            tracking.await_measures(submission_id)
    else:
        registry.update(submission_id, lambda record: record.with_run("verdict", Run(process=dead_process())))
        reap(registry, Settings())

    assert (registry.get(submission_id).status, registry.get(submission_id).verdict) == ("deployed", None)
    assert runs.end(registry, submission_id, "score")


def test_a_submit_run_that_starts_again_after_the_deployment_has_nothing_to_do(registry, monkeypatch):
    monkeypatch.setattr(registration, "open_registry", lambda: registry)
    monkeypatch.setattr(registration, "load_settings", lambda _: Settings())
    record = deployed(registry, flow_run_id="run")
    assert "is deployed already" in registration.register(record.submission, None, announced=False)
