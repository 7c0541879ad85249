import pytest

from greenroom.pipeline.lifecycle import service
from greenroom.settings.platform_file import read_platform_file
from greenroom.storage.records.record import Findings
from greenroom.submission.generation import Generation
from greenroom.targets.base import ReadyService
from greenroom.targets.local import LocalTarget
from tests.support.records import deployed, stored_artifact


@pytest.mark.parametrize(
    ("line", "seconds"), [("slots: 1", 1800), ("idle_seconds: 5", 5), ("idle_seconds: 0", None)]
)
def test_a_service_gets_the_platforms_idle_time_and_the_pinned_reward_model(
    registry, tmp_path, monkeypatch, line, seconds
):
    (tmp_path / "platform.yaml").write_text(f"target: {{{line}}}")
    sizes = {"commit": None, "architecture": "Llama", "parameters": 1, "source_bytes": 1}
    reward = {"reward_model": "org/reward", "reward_commit": "c" * 40}
    record = deployed(
        registry,
        settings=read_platform_file(tmp_path / "platform.yaml").settings,
        findings=Findings(**sizes, generation=Generation(), formatter=None, **reward),
        artifact=stored_artifact(),
    )
    specs = []
    monkeypatch.setattr(
        LocalTarget, "deploy", lambda _, owner, spec, size: specs.append(spec) or ReadyService("", {})
    )
    service.start_service(registry, record)
    assert [(spec.idle_seconds, spec.reward_revision) for spec in specs] == [(seconds, "c" * 40)]
