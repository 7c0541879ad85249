from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.errors import BadInputError
from greenroom.lifecycle import runs
from greenroom.registry.record import Run
from tests.support.records import deployed, pending


def test_exactly_one_of_the_runs_that_end_at_once_owes_the_verdict(registry):
    duties = ("submit", "profile", "score")
    for _ in range(10):
        submission_id = deployed(registry, runs=dict.fromkeys(duties, Run())).submission_id
        with ThreadPoolExecutor(3) as pool:
            owing = list(pool.map(runs.end, [registry] * 3, [submission_id] * 3, duties))
        assert owing.count(True) == 1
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
