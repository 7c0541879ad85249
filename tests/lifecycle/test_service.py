import pytest

from greenroom.lifecycle import service
from greenroom.platform_file import read_platform_file
from greenroom.preflight.findings import Findings
from greenroom.submission.generation import Generation
from greenroom.targets.base import ReadyService
from greenroom.targets.local import LocalTarget
from tests.support.records import deployed, stored_artifact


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
