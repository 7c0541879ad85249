import pytest
from click.testing import CliRunner

from greenroom.cli.main import greenroom
from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.triggers.queue import Commit, CommitQueue
from greenroom.pipeline.triggers.triage import Declined, Triage, confirm, triage
from greenroom.pipeline.triggers.watches import Watch, Watchlist, list_watches, remove_watch, save_watch
from greenroom.settings import Settings
from tests.support.hub import files_of

STRICT = {"gates": {"min_family_friendly": 0.9}}


def test_only_a_whole_repo_whose_used_files_changed_gets_a_submission(hub, tiny_model):
    watch, files, last = Watch.from_typed({"model_repo": "triage/model"}), files_of(tiny_model), None

    def push(changes):
        return triage(Commit(repo=watch.name, revision=hub.push(watch.name, changes)), watch, last)

    assert "has no config.json" in push({"README.md": b"soon"}).why_not
    assert "has no weights" in push(files | {"model.safetensors": None}).why_not
    whole = push(files)
    assert whole.why_not is None

    last = Commit(
        repo=watch.name, revision="r", fingerprint=whole.fingerprint, submission_id="triage-model_v1"
    )
    assert (
        "no file that we use since triage-model_v1" in push({"README.md": b"done", "runs/log": b"1"}).why_not
    )
    assert push({"chat_template.jinja": b"fixed"}).why_not is None
    assert hub.bytes_served(watch.name) == 0


def test_an_adapter_waits_for_its_tensors_and_counts_its_base_among_the_used_files(hub, tiny_model):
    watch, last = Watch.from_typed({"model_repo": "triage/adapter"}), None

    def push(changes):
        return triage(Commit(repo=watch.name, revision=hub.push(watch.name, changes)), watch, last)

    config = {"adapter_config.json": b'{"base_model_name_or_path": "triage/base"}'}
    assert "no adapter_model.safetensors" in push(config).why_not
    assert push({"adapter_model.safetensors": b"first"}) == Triage(), (
        "Its record will tell of the absent base"
    )

    hub.push("triage/base", files_of(tiny_model))
    last = Commit(repo=watch.name, revision="r", fingerprint=push({}).fingerprint, submission_id="a_v1")
    assert "no file that we use" in push({"README.md": b"done"}).why_not
    hub.push("triage/base", {"model.safetensors": b"trained further"})
    assert push({}).why_not is None
    assert hub.bytes_served("triage/base") == 0


def test_pickled_shards_wait_for_the_last_one(hub, tiny_model):
    watch = Watch.from_typed({"model_repo": "triage/pickles"})
    index = {"pytorch_model.bin.index.json": b'{"weight_map": {"a": "1.bin", "b": "2.bin"}}'}
    first = hub.push(watch.name, files_of(tiny_model) | index | {"model.safetensors": None, "1.bin": b"1"})
    second = hub.push(watch.name, {"2.bin": b"2"})

    assert "not there: 2.bin" in triage(Commit(repo=watch.name, revision=first), watch, None).why_not
    assert triage(Commit(repo=watch.name, revision=second), watch, None).fingerprint


@pytest.fixture
def queue(registry):
    return CommitQueue(registry)


@pytest.fixture
def deliver(registry, queue):
    """A webhook, and the runs that it leads to. Returns the records that they make."""

    def run(repo, revision):
        commit, made = queue.offer(repo, revision), []
        while commit:
            found = confirm(queue, commit, Watchlist.read(registry))
            if not isinstance(found, Declined):
                made.append(
                    queue.claim(commit, found, Settings(), fingerprint=None, flow_run_id=commit.revision)
                )
            commit = found.head if isinstance(found, Declined) else None
        return [
            (r.submission_id, r.submission.revision, r.submission.gates.min_family_friendly) for r in made
        ]

    return run


def watch(registry, name, **typed):
    save_watch(registry, Watch.from_typed({"model_repo": name, **typed}))


def test_a_webhook_that_comes_after_the_head_has_shipped_submits_nothing(hub, queue, deliver):
    first, _, third = (hub.push("late/chat", {"a": bytes(n)}) for n in range(3))
    assert deliver("late/chat", third) == [("late-chat_v1", third, None)]
    assert deliver("late/chat", first) == []
    assert [commit.revision for commit in queue.latest()] == [third]


@pytest.mark.parametrize("is_head_queued", [False, True])
def test_a_late_webhook_submits_the_head_of_the_watched_branch(hub, registry, queue, deliver, is_head_queued):
    name = f"hint/chat{is_head_queued:d}"
    watch(registry, name, revision="release")
    first, head = (hub.push(name, {"a": bytes(n)}, branch="release") for n in range(2))
    hub.push(name, {"a": b"main"})
    if is_head_queued:
        queue.offer(name, head)
    assert [revision for _, revision, _ in deliver(name, first)] == [head]


def test_a_commit_of_a_deleted_branch_is_skipped_with_the_cause(hub, registry, queue, deliver):
    watch(registry, "cut/chat", revision="release")
    commit = hub.push("cut/chat", {"a": b""})
    assert deliver("cut/chat", commit) == []
    assert "has no branch" in queue.find("cut/chat", commit).note


def test_an_outages_next_try_goes_on_behind_a_head_that_was_skipped(hub, registry, queue, deliver):
    first = hub.push("again/chat", {"a": b""})
    deliver("again/chat", first)
    queue.skip(queue.offer("again/chat", hub.push("again/chat", {"README.md": b""})), "Only the README.")
    runs.abort(registry, "again-chat_v1", "submit", "504", retryable=True)
    queue.requeue_outages()
    assert isinstance(confirm(queue, queue.find("again/chat", first), Watchlist.read(registry)), Watch)


@pytest.mark.parametrize(
    ("watched", "old", "new"),
    [("one/chat", "one/chat", "one/story"), ("two/chat-*", "two/chat-1", "elsewhere/story")],
)
def test_a_renamed_repo_keeps_its_watch_and_stays_removed_with_it(hub, registry, deliver, watched, old, new):
    watch(registry, watched, **STRICT)
    deliver(old, hub.push(old, {"a": b"1"}))
    hub.rename(old, new)
    second = hub.push(new, {"a": b"2"})
    assert deliver(new, second) == [(f"{old.replace('/', '-')}_v2", second, 0.9)]
    assert deliver(old, second) == []

    remove_watch(registry, watched)
    assert deliver(new, hub.push(new, {"a": b"3"})) == []


def test_a_renamed_repos_own_watch_still_wins_over_a_pattern(hub, registry, deliver):
    watch(registry, "own/chat", **STRICT)
    watch(registry, "own")
    commit = hub.push("own/chat", {"a": b""})
    hub.rename("own/chat", "own/story")
    assert deliver("own/story", commit) == [("own-chat_v1", commit, 0.9)]


def test_adding_a_watch_again_prints_what_changes_and_keeps_its_gates(hub, registry):
    hub.push("twice/chat", {"a": b""})
    watch(registry, "twice/chat", profile="q4", **STRICT)
    said = CliRunner().invoke(greenroom, ["watch", "add", "twice/chat", "--keep", "3"]).stdout
    assert said.splitlines()[:-1] == ['profile: "q4" -> "s0"', "keep: 2 -> 3"]
    assert list_watches(registry)[0].template.gates.min_family_friendly == 0.9
