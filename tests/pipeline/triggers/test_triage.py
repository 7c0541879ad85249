from greenroom.pipeline.triggers.queue import Commit
from greenroom.pipeline.triggers.triage import Triage, triage
from greenroom.pipeline.triggers.watches import Watch
from tests.support.hub import files_of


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
