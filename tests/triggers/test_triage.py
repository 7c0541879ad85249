from greenroom.triggers.queue import Commit
from greenroom.triggers.triage import triage
from greenroom.triggers.watches import Watch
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
