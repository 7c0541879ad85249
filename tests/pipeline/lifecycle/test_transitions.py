import pytest

from greenroom.errors import BadInputError, GreenroomError
from greenroom.pipeline.lifecycle import transitions
from greenroom.settings import Settings
from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.records.record import Findings
from tests.support.records import deployed, pending, stored_artifact

WHO = {"by": "a test", "why": "to see"}


def test_teardown_deletes_only_what_no_other_submission_needs(registry):
    shared, sibling = stored_artifact(), stored_artifact(template="fixed")
    first, second, third = (deployed(registry, artifact=a).submission_id for a in (shared, shared, sibling))
    transitions.deactivate(registry, second, **WHO)

    def stored_after_teardown(submission_id):
        transitions.teardown(registry, submission_id, **WHO)
        store = open_store(Settings())
        return {key.split("/")[0] for kind in ("weights", "artifacts") for key in store.list(kind)}

    assert stored_after_teardown(first) == {shared.key, sibling.key, shared.weights_key}
    assert stored_after_teardown(second) == {sibling.key, shared.weights_key}
    assert stored_after_teardown(third) == set()


def test_each_change_is_recorded_once_with_who_and_why(registry):
    submission_id = deployed(registry).submission_id
    for change in (
        transitions.deactivate,
        transitions.deactivate,
        transitions.teardown,
        transitions.deactivate,
    ):
        record = change(registry, submission_id, **WHO)
    assert [(c.status, c.by, c.why) for c in record.history[2:]] == [
        ("inactive", "a test", "to see"),
        ("torndown", "a test", "to see"),
    ]
    with pytest.raises(BadInputError, match=r"is torndown.*resubmit"):
        transitions.needs_activation(registry, submission_id)


def test_a_submission_that_is_being_deployed_is_left_alone(registry):
    with pytest.raises(BadInputError, match="still being deployed"):
        transitions.teardown(registry, pending(registry).submission_id, **WHO)


def test_an_activation_that_fails_leaves_it_inactive_with_the_cause(registry):
    findings = Findings(
        commit=None,
        architecture="A",
        parameters=1,
        source_bytes=1,
        generation={},
        formatter=None,
        reward_model="r",
    )
    submission_id = deployed(registry, artifact=stored_artifact(), findings=findings).submission_id
    open_store(Settings()).delete("artifacts")

    assert transitions.needs_activation(registry, submission_id)
    with pytest.raises(GreenroomError, match="is gone"):
        transitions.activate(registry, submission_id, **WHO)
    record = registry.get(submission_id)
    assert (record.status, record.runs, "is gone" in record.error) == ("inactive", {}, True)
