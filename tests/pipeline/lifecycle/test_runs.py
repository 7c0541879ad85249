from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from greenroom.errors import BadInputError
from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.lifecycle.champion import promote
from greenroom.pipeline.lifecycle.reaper import close_dead_runs
from greenroom.pipeline.lifecycle.verdict import write_verdict
from greenroom.storage.records.record import Run
from greenroom.system.processes import Process
from tests.support.records import dead_process, deployed, pending


def test_exactly_one_of_the_runs_that_end_at_once_owes_the_verdict(registry):
    kinds = ("submit", "profile", "score")
    for _ in range(10):
        submission_id = deployed(registry, runs=dict.fromkeys(kinds, Run())).submission_id
        with ThreadPoolExecutor(3) as pool:
            must_decide = list(pool.map(runs.end, [registry] * 3, [submission_id] * 3, kinds))
        assert must_decide.count(True) == 1
        assert list(registry.get(submission_id).runs) == ["verdict"]


def test_a_failed_measure_leaves_the_service_and_a_failed_submit_does_not(registry):
    submission_id = deployed(registry, runs={"submit": Run()}).submission_id
    runs.begin(registry, submission_id, "score", "run")
    runs.abort(registry, submission_id, "score", "the judge broke")
    assert not runs.end(registry, submission_id, "score")
    record = registry.get(submission_id)
    assert (record.status, record.stage("score").error) == ("deployed", "the judge broke")

    runs.abort(registry, submission_id, "submit", "Ctrl-C")
    assert not runs.end(registry, submission_id, "submit")
    record = registry.get(submission_id)
    assert (record.status, record.error, record.service_url, record.runs) == ("failed", "Ctrl-C", None, {})


@pytest.mark.parametrize("ending", ["Ctrl-C", "a kill"])
@pytest.mark.parametrize("use", ["champion", "previous champion", "pinned"])
def test_one_that_was_put_to_use_while_it_was_scored_stays_live(registry, monkeypatch, use, ending):
    monkeypatch.setattr(runs, "open_target", lambda _: pytest.fail("Its service was removed."))
    run = Run(process=Process.of() if ending == "Ctrl-C" else dead_process())
    record = deployed(registry, decision=None, runs={"submit": run, "score": run}, pinned=use == "pinned")
    if use != "pinned":
        promote(registry, record.submission_id, by="a test", why="to see", force=True)
    if use == "previous champion":
        promote(registry, deployed(registry).submission_id, by="a test", why="to see")

    if ending == "a kill":
        close_dead_runs(registry, record)
    else:
        for run_kind in ("score", "submit"):
            runs.abort(registry, record.submission_id, run_kind, ending)
            if runs.end(registry, record.submission_id, run_kind):
                write_verdict(registry, record.submission_id)

    after = registry.get(record.submission_id)
    assert (after.status, after.verdict, after.runs) == ("deployed", "inconclusive", {})
    assert (after.service_url, after.error is not None) == (record.service_url, True)


def test_a_duty_has_one_run_at_a_time_and_needs_the_right_status(registry):
    submission_id = pending(registry).submission_id
    with pytest.raises(BadInputError, match="is pending, and score needs it to be deployed"):
        runs.begin(registry, submission_id, "score", "run")
    runs.begin(registry, submission_id, "submit", "first")
    with pytest.raises(BadInputError, match="already has a submit run"):
        runs.begin(registry, submission_id, "submit", "second")


def test_a_failed_run_that_prefect_retries_keeps_its_id(registry):
    submission_id = pending(registry).submission_id
    runs.abort(registry, submission_id, "submit", "an outage")
    record = runs.begin(registry, submission_id, "submit", "run")
    assert ([change.status for change in record.history], record.error) == (
        ["pending", "failed", "pending"],
        None,
    )


def test_a_measure_that_runs_again_clears_its_own_error_alone(registry):
    submission_id = deployed(registry, error="score: the judge died").submission_id
    assert runs.begin(registry, submission_id, "profile", "a run").error == "score: the judge died"
    assert runs.begin(registry, submission_id, "score", "another").error is None


@pytest.mark.parametrize("closer", ["itself", "the reaper"])
def test_a_run_that_begins_while_the_one_before_is_cleaned_up_keeps_the_record(registry, monkeypatch, closer):
    first = Run(flow_run_id="run", process=Process.of() if closer == "itself" else dead_process())
    second = {"submit": Run(flow_run_id="run", process=Process(host="another-pod", pid=1, started=0))}
    record = registry.set(pending(registry).submission_id, runs={"submit": first})
    target = SimpleNamespace(remove=lambda owner: registry.set(owner, runs=second), list_resources=dict)
    monkeypatch.setattr(runs, "open_target", lambda _: target)

    if closer == "itself":
        assert not runs.abort(registry, record.submission_id, "submit", "drained")
        assert not runs.end(registry, record.submission_id, "submit")
    else:
        close_dead_runs(registry, record)

    record = registry.get(record.submission_id)
    assert (record.status, record.runs) == ("pending", second)


def test_a_run_that_the_reaper_has_failed_does_not_fail_again(registry):
    submission_id = pending(registry).submission_id
    assert runs.abort(registry, submission_id, "submit", "silent")
    assert not runs.abort(registry, submission_id, "submit", "its service is gone")
    assert [change.why for change in registry.get(submission_id).history] == ["submitted", "silent"]
