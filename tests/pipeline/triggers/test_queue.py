from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.triggers.queue import MAX_ATTEMPTS, CommitQueue
from greenroom.pipeline.triggers.watches import Watch
from greenroom.settings import Settings
from greenroom.storage.records.record import now
from greenroom.storage.registry.registry import Registry

pytestmark = pytest.mark.usefixtures("either_database")

WATCH = Watch.from_typed({"model_repo": "Org/Name", "generation_params": {"best_of": 2}})


@pytest.fixture
def queue(registry):
    return CommitQueue(registry)


def claim(queue, revision, run="run"):
    return queue.claim(
        queue.find("org/name", revision), WATCH, Settings(), fingerprint=revision, flow_run_id=run
    )


def queued(queue):
    return [commit.revision for commit in queue.queued()]


def test_one_commit_gives_one_submission_however_often_it_is_announced(queue, registry):
    def announce_and_run(number):
        restarted = CommitQueue(Registry.open())
        restarted.offer(("org/name", "ORG/NAME")[number % 2], "a", head_at=None if number % 3 else now())
        return claim(restarted, "a", f"run {number}")

    with ThreadPoolExecutor(8) as pool:
        [record] = filter(None, pool.map(announce_and_run, range(16)))
    assert registry.records() == [record]
    assert (record.submission.model_repo, record.submission.revision) == ("Org/Name", "a")
    assert record.submission.generation_params.best_of == 2


def test_a_newer_commit_supersedes_only_what_is_still_queued_for_its_repo(queue):
    queue.offer("org/name", "a")
    claim(queue, "a")
    for repo, revision in (("org/name", "b"), ("org/other", "x"), ("org/name", "c")):
        queue.offer(repo, revision)
    assert queued(queue) == ["x", "c"]
    assert claim(queue, "b") is None
    assert queue.find("org/name", "a").state == "submitted"


def test_a_late_webhook_does_not_push_the_head_out_for_good(queue):
    queue.offer("org/name", "c", parent="b")
    assert queue.offer("org/name", "b", parent="a") is None
    queue.offer("org/name", "a")
    queue.offer("org/name", "c", head_at=now())
    assert queued(queue) == ["c"]


def test_a_slow_poll_does_not_push_out_a_commit_that_came_meanwhile(queue):
    asked_at = now()
    queue.offer("org/name", "b", parent="a")
    queue.offer("org/name", "a", head_at=asked_at)
    assert queued(queue) == ["b"]


def test_a_skipped_head_is_queued_again_once_its_watch_has_changed(queue):
    queue.skip(queue.offer("org/name", "a"), "It needs a subfolder.")
    assert queue.offer("org/name", "a", head_at=now()) is None
    queue.reconsider(WATCH)
    assert queue.offer("org/name", "a", head_at=now()).state == "queued"


def test_a_skipped_commit_does_not_end_the_tries_of_the_one_before(queue, registry):
    queue.offer("org/name", "a")
    record = claim(queue, "a")
    queue.skip(queue.offer("org/name", "b"), "It changes only the README.")
    runs.abort(registry, record.submission_id, "submit", "504", retryable=True)
    queue.requeue_outages()
    assert queued(queue) == ["a"]


def test_after_an_outage_it_is_tried_again_under_the_same_id_but_not_for_ever(queue, registry):
    queue.offer("org/name", "a")
    for attempt in range(MAX_ATTEMPTS):
        record = claim(queue, "a", f"run {attempt}")
        assert (record.submission_id, record.status, record.flow_run_id) == (
            "org-name_v1",
            "pending",
            f"run {attempt}",
        )
        runs.abort(registry, "org-name_v1", "submit", "504", retryable=True)
        assert queue.last_submitted("org/name") is None
        queue.requeue_outages()
    assert queued(queue) == []


@pytest.mark.parametrize("has_successor", [False, True])
def test_bad_input_or_a_newer_commit_ends_the_tries(queue, registry, has_successor):
    queue.offer("org/name", "a")
    runs.abort(registry, claim(queue, "a").submission_id, "submit", "a cause", retryable=has_successor)
    if has_successor:
        queue.offer("org/name", "b")
    queue.requeue_outages()
    assert "a" not in queued(queue)
