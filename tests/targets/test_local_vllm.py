from dataclasses import replace

import pytest

from greenroom.cli.commands.maintenance import platform_checks
from greenroom.cli.doctor.checks import run_checks
from greenroom.errors import BadInputError
from greenroom.settings import Settings
from greenroom.settings.target import TargetSettings
from greenroom.targets.kubernetes.manifests import Identity, service_manifests
from greenroom.targets.vllm import plan_vllm
from tests.support import vllm_facts
from tests.support.stand_in_vllm import install_programs
from tests.targets.specs import SMALL, service_spec

TWO_GPUS_WORTH = replace(SMALL, weight_bytes=30 * 10**9)


@pytest.fixture
def box(tmp_path, monkeypatch):
    gpus = [("NVIDIA L4", 23034, 1000), ("NVIDIA L4", 23034, 22000), ("NVIDIA L4", 23034, 23000)]
    monkeypatch.setenv("PATH", str(install_programs(tmp_path, gpus)))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def test_vllm_gets_the_clusters_arguments_the_freest_gpus_and_a_share_of_them(box):
    launch = plan_vllm(TargetSettings(), TWO_GPUS_WORTH)
    _, *arguments = launch.command("/mnt/models", "m_v1", 8000)
    _, manifest = service_manifests(
        Identity(TargetSettings(), "m_v1"), service_spec(), TWO_GPUS_WORTH, 2, "x"
    )
    assert arguments[:-2] == manifest["spec"]["predictor"]["containers"][0]["args"]
    given = vllm_facts.parse_arguments(arguments)
    assert (given.gpu_memory_utilization, given.allowed_origins) == (0.72, [])
    assert (launch.variables["CUDA_VISIBLE_DEVICES"], launch.gpu_counts) == ("2,1", {"NVIDIA L4": 2})


def test_it_keeps_to_the_gpus_that_the_user_allows(box, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1,0")
    assert plan_vllm(TargetSettings(), SMALL).variables["CUDA_VISIBLE_DEVICES"] == "1"
    assert plan_vllm(TargetSettings(device="cuda:1"), SMALL).variables["CUDA_VISIBLE_DEVICES"] == "0"


def test_without_vllm_or_a_gpu_the_embedded_engine_serves_unless_vllm_was_asked_for(box):
    assert plan_vllm(TargetSettings(engine="embedded"), SMALL) is None
    assert plan_vllm(TargetSettings(device="cpu"), SMALL) is None
    (box / "nvidia-smi").unlink()
    assert plan_vllm(TargetSettings(), SMALL) is None
    with pytest.raises(BadInputError, match="lists no GPU"):
        plan_vllm(TargetSettings(engine="vllm"), SMALL)
    with pytest.raises(BadInputError, match="no such program"):
        plan_vllm(TargetSettings(engine="vllm", vllm_program="~/absent/vllm"), SMALL)


def test_doctor_looks_for_a_vllm_that_was_asked_for(box):
    *_, check = platform_checks(Settings(target={"engine": "vllm", "device": "cuda:0"}), needs="blocks")
    (found,) = run_checks([check])
    assert (found.status, found.detail) == ("ok", f"{box}/vllm, on NVIDIA L4")
    (box / "vllm").unlink()
    (found,) = run_checks([check])
    assert (found.status, "Install vllm==" in found.detail) == ("failed", True)
