"""States of a pod that only a real kubelet reports."""

from types import SimpleNamespace

import pytest

from greenroom.errors import GreenroomError
from greenroom.settings.target import TargetSettings
from greenroom.targets.kubernetes import jobs, pods
from greenroom.targets.kubernetes.api import JOB, POD
from greenroom.targets.kubernetes.manifests import Identity
from tests.support.cluster.kserve import NO_ISTIO

KILLED = [{"name": "package", "state": {"terminated": {"exitCode": 137, "reason": "Error"}}}]


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (
            {
                "reason": "Evicted",
                "message": "Usage of EmptyDir exceeds the limit. ",
                "containerStatuses": KILLED,
            },
            "its node: Evicted: Usage of EmptyDir exceeds the limit.$",
        ),
        (
            {"reason": "UnexpectedAdmissionError", "message": "no healthy devices present"},
            "its node: UnexpectedAdmissionError: no healthy devices present",
        ),
        ({"containerStatuses": KILLED}, "ended with exit status 137"),
    ],
)
def test_a_failed_job_gives_the_reason_of_its_pods_node(status, words):
    failed = {"type": "Failed", "status": "True", "reason": "BackoffLimitExceeded"}
    found = {
        JOB: {"metadata": {}, "status": {"conditions": [failed]}},
        POD: {"metadata": {"name": "p", "creationTimestamp": ""}, "status": {"phase": "Failed", **status}},
    }
    api = SimpleNamespace(
        settings=TargetSettings(),
        list=lambda kind, _: [found[kind]],
        annotate=lambda *_: None,
        request=lambda *_: b"",
    )
    with pytest.raises(GreenroomError, match=words):
        jobs._Follower(api, Identity(api.settings, "m_v1", "package"), "launch").check()


BEFORE, CREATED, AFTER = (f"2026-05-04T10:00:0{second}Z" for second in (1, 2, 3))
SERVICE = {"metadata": {"name": "m-v1", "uid": "service", "creationTimestamp": CREATED}}
PENDING = {"metadata": {"name": "m-v1-predictor-5d-x", "uid": "pod"}, "status": {"phase": "Pending"}}
DOWNLOADING = PENDING | {
    "status": {"phase": "Pending", "initContainerStatuses": [{"state": {"running": {}}}]}
}


@pytest.mark.parametrize(
    ("its_pods", "name", "uid", "at", "message", "is_told"),
    [
        ([], "m-v1", "service", AFTER, "fails to reconcile the predictor", True),
        ([], "m-v1-predictor-5d", "replicas", CREATED, "exceeded quota", True),
        ([PENDING], "m-v1-predictor-5d-x", "pod", AFTER, "MountVolume.SetUp failed", True),
        ([], "m-v1", "service", AFTER, NO_ISTIO[1], False),
        ([PENDING], "m-v1", "service", AFTER, NO_ISTIO[1], False),
        ([], "m-v1", "service", AFTER, "Failed to update status: the object has been modified", False),
        ([], "m-v1", "an earlier service", BEFORE, "fails to reconcile the predictor", False),
        ([], "m-v1-predictor-77", "earlier replicas", BEFORE, "exceeded quota", False),
        ([], "m-v1-profiler-predictor-5d", "the profiler's", AFTER, "exceeded quota", False),
        ([], "m-v1-package", "the Job", AFTER, "exceeded quota", False),
        ([PENDING], "m-v1-predictor-5d", "replicas", AFTER, "exceeded quota", False),
        ([DOWNLOADING], "m-v1-predictor-5d-x", "pod", AFTER, "MountVolume.SetUp failed", False),
    ],
)
def test_a_warning_is_told_only_if_it_holds_this_service_up_now(its_pods, name, uid, at, message, is_told):
    event = {
        "involvedObject": {"name": name, "uid": uid},
        "reason": "Why",
        "message": message,
        "lastTimestamp": at,
    }
    api = SimpleNamespace(list=lambda *_, **__: [event])
    assert pods.pending_reason(api, SERVICE, its_pods) == (
        f"m-v1 is held up: Why: {message}" if is_told else ""
    )


@pytest.mark.parametrize(
    ("reason", "told"),
    [
        ("BackoffLimitExceeded", ""),
        ("DeadlineExceeded", ""),
        ("FailedCreate", "j is held up: FailedCreate: Why"),
    ],
)
def test_a_job_that_ends_while_it_is_read_is_not_held_up(reason, told):
    job = {"metadata": {"name": "j", "uid": "job", "creationTimestamp": CREATED}}
    event = {"involvedObject": job["metadata"], "reason": reason, "message": "Why", "lastTimestamp": AFTER}
    assert pods.pending_reason(SimpleNamespace(list=lambda *_, **__: [event]), job, []) == told


def test_the_log_of_a_container_that_was_started_again_has_the_run_that_failed():
    status = {"name": "engine", "state": {"running": {}}, "lastState": {"terminated": {"exitCode": 1}}}
    api = SimpleNamespace(
        settings=TargetSettings(),
        request=lambda *call: b"It failed.\n" if call[-1]["previous"] else b"Loading.\n",
    )
    log = pods.whole_log(api, {"metadata": {"name": "p"}, "status": {"containerStatuses": [status]}})
    assert log == "==> p engine, before its restart\nIt failed.\n==> p engine\nLoading.\n"
