import threading
from types import SimpleNamespace

import httpx
import psutil
import pytest

from greenroom.settings import Settings
from greenroom.submission.generation import Generation
from greenroom.targets.children import read_started
from greenroom.targets.factory import open_target
from tests.support.hub import files_of
from tests.support.platform import eventually
from tests.targets.specs import SMALL, service_spec


def test_a_slow_removal_spares_the_service_that_replaces_the_one_it_stops(home, monkeypatch):
    def stop_slowly(grace):
        stopping.set()
        replaced.wait(0.3)

    stopping, replaced, folder = threading.Event(), threading.Event(), home / "run" / "owner"
    folder.mkdir(parents=True)
    retiring = open_target(Settings())
    service = SimpleNamespace(
        process=SimpleNamespace(stop_group=stop_slowly, kill_survivors=lambda _: None),
        shared_memory=str(home),
    )
    monkeypatch.setattr(retiring, "_started", lambda _: {"service": service})
    (retirement := threading.Thread(target=retiring.remove, args=["owner"])).start()
    stopping.wait()

    open_target(Settings()).remove("owner")
    folder.mkdir()
    replaced.set()

    retirement.join()
    assert folder.exists()


@pytest.mark.slow
def test_a_service_fetches_a_private_reward_model_and_keeps_no_token(
    home, hub, tiny_model, tiny_reward_model, tmp_path, monkeypatch
):
    hub.push("team/private-reward", files_of(tiny_reward_model), token="hf_sesame")
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "hf_sesame"}
    for name, value in (variables | {"GREENROOM_MANAGE_TOKEN": "sesame"}).items():
        monkeypatch.setenv(name, value)
    generation = Generation(best_of=2, max_output_tokens=4)
    spec = service_spec(
        tiny_model.as_uri(), generation=generation, reward_model="team/private-reward", idle_seconds=0.2
    )
    target = open_target(Settings(target={"device": "cpu"}))
    try:
        url = target.deploy("m_v1", spec, SMALL).url
        service = psutil.Process(read_started(home / "run" / "m_v1" / "service.process").process.pid)
        assert "sesame" not in str((service.environ(), service.cmdline()))
        eventually(lambda: "Unloaded the reward model" in target.service_log("m_v1"), 30)
        answer = httpx.post(f"{url}/reward", json={"context": "Hi", "candidates": ["Ho"]}, timeout=60)
        assert answer.is_success, answer.text
    finally:
        target.remove("m_v1")
