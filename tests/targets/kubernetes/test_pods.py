"""States of a pod that only a real kubelet reports."""

from types import SimpleNamespace

import pytest

from greenroom.errors import GreenroomError
from greenroom.settings.target import TargetSettings
from greenroom.targets.kubernetes import jobs
from greenroom.targets.kubernetes.api import JOB, POD
from greenroom.targets.kubernetes.manifests import Identity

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
