"""What every target must do with a service. Jobs need Prefect, and are tested with the flows."""

import httpx
import pytest

from greenroom.errors import DeadlineError, GreenroomError
from greenroom.serving.spec import ServiceSpec
from greenroom.submission.generation import Generation
from greenroom.targets.base import Presence
from greenroom.targets.local import LocalTarget
from greenroom.targets.settings import TargetSettings


@pytest.fixture(params=["local"])
def open_target(home):
    yield lambda **settings: LocalTarget(TargetSettings(device="cpu", **settings), home)
    LocalTarget(TargetSettings(), home).remove("m_v1")


def spec(folder):
    return ServiceSpec(model_name="m_v1", model_path=folder.as_uri(), generation=Generation(best_of=1))


def test_a_service_is_found_and_removed_by_its_owner_alone(open_target, tiny_model):
    service = open_target().deploy("m_v1", spec(tiny_model))
    assert service.gpu_counts == {}

    open_target().remove("m_v")
    assert open_target().survey() == {"m_v1": Presence(has_service=True, has_awaited_job=False)}
    assert httpx.get(f"{service.url}/v1/models").json()["data"][0]["id"] == "m_v1"

    open_target().remove("m_v1")
    assert open_target().survey() == {}
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{service.url}/health")
    assert "Serving m_v1" in open_target().service_log("m_v1")


def test_a_service_that_cannot_start_fails_at_once_with_its_last_lines(open_target, tmp_path):
    with pytest.raises(GreenroomError, match=r"(?s)ended with exit status.*absent"):
        open_target().deploy("m_v1", spec(tmp_path / "absent"))
    assert open_target().survey() == {}


def test_the_deadline_names_what_was_awaited_and_leaves_nothing(open_target, tiny_model):
    with pytest.raises(DeadlineError, match="the service of m_v1 to be ready"):
        open_target(deploy_deadline=0.1).deploy("m_v1", spec(tiny_model))
    assert open_target().survey() == {}
