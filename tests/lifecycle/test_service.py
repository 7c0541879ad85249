from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.lifecycle import service
from greenroom.platform_file import read_platform_file
from greenroom.preflight.findings import Findings
from greenroom.registry.record import Run
from greenroom.settings import Settings
from greenroom.submission.generation import Generation
from greenroom.targets.base import ReadyService
from greenroom.targets.local import LocalTarget
from tests.support.platform import eventually
from tests.support.records import dead_process, deployed, stored_artifact

WAITS = "Scoring waits until the service has been profiled"


@pytest.fixture(autouse=True)
def _log(caplog):
    caplog.set_level("INFO", "greenroom")


def test_with_no_gpu_to_spare_scoring_waits_for_a_profile_that_has_yet_to_begin(registry, caplog):
    record = deployed(registry, runs={"profile": Run(flow_run_id="queued")})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(service.await_profiling, registry, record)
        eventually(lambda: WAITS in caplog.messages, 30)
        assert not waiting.done()
        registry.set(record.submission_id, runs={})
        waiting.result(30)


def test_it_waits_no_longer_than_a_profile_may_take(registry, caplog):
    settings = Settings(evaluation={"profile_deadline": 0.01})
    record = deployed(registry, settings=settings, runs={"profile": Run(flow_run_id="queued")})
    service.await_profiling(registry, record)
    assert caplog.messages == [WAITS]


def test_it_waits_for_neither_a_dead_run_nor_one_with_a_gpu_of_its_own(registry, caplog, monkeypatch):
    killed = Run(flow_run_id="killed", process=dead_process())
    service.await_profiling(registry, deployed(registry, runs={"profile": killed}))
    monkeypatch.setattr(service, "_has_room_for_profiler", lambda record: True)
    service.await_profiling(registry, deployed(registry, runs={"profile": Run(flow_run_id="queued")}))
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("line", "seconds"), [("slots: 1", 1800), ("idle_seconds: 5", 5), ("idle_seconds: 0", None)]
)
def test_the_platform_file_says_when_a_service_unloads(registry, tmp_path, monkeypatch, line, seconds):
    (tmp_path / "platform.yaml").write_text(f"target: {{{line}}}")
    sizes = {"commit": None, "architecture": "Llama", "parameters": 1, "source_bytes": 1}
    record = deployed(
        registry,
        settings=read_platform_file(tmp_path / "platform.yaml").settings,
        findings=Findings(**sizes, generation=Generation(), formatter=None, reward_model="org/reward"),
        artifact=stored_artifact(),
    )
    specs = []
    monkeypatch.setattr(
        LocalTarget, "deploy", lambda _, owner, spec, size: specs.append(spec) or ReadyService("", {})
    )
    service.start_service(registry, record)
    assert [spec.idle_seconds for spec in specs] == [seconds]
