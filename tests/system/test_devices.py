import pytest
import torch

from greenroom.errors import BadInputError
from greenroom.system import nvidia
from greenroom.system.devices import choose_device, fastest_dtype
from tests.support.cuda import NO_DRIVER, TOO_OLD, without_cuda


@pytest.mark.parametrize(
    ("feature", "dtype"),
    [
        ("avx2", torch.float32),
        ("avx512_bf16", torch.bfloat16),
        ("amx_bf16", torch.bfloat16),
        ("bf16", torch.bfloat16),
    ],
)
def test_a_cpu_gets_bfloat16_only_with_its_instructions(feature, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False, feature: True})
    assert fastest_dtype(torch.device("cpu")) == dtype


@pytest.mark.parametrize(
    ("words", "is_mounted", "path", "message"),
    [
        (TOO_OLD, False, "", r"too old \(found version 12040\)\. CUDA 13 needs version 580"),
        (TOO_OLD, True, "/lib:{}/", "needs version 580"),
        (
            NO_DRIVER,
            True,
            "/lib",
            "Found no NVIDIA driver on your system. The driver is in .*LD_LIBRARY_PATH",
        ),
        (
            "CUDA error: no kernel image is available\nMore",
            False,
            "",
            "no kernel image is available. See what",
        ),
    ],
)
def test_a_gpu_that_was_asked_for_and_cannot_be_used_fails_with_the_cause(
    words, is_mounted, path, message, tmp_path, monkeypatch
):
    without_cuda(monkeypatch, words)
    monkeypatch.setattr(nvidia, "GKE_LIBRARIES", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", path.format(tmp_path))
    if is_mounted:
        (tmp_path / "libcuda.so.1").touch()
    with pytest.raises(BadInputError, match=message):
        choose_device("cuda")
    assert choose_device("auto") == torch.device("cpu")


def test_attention_is_kept_from_cudnn_which_would_plan_anew_for_each_token():
    torch.backends.cuda.enable_cudnn_sdp(True)
    choose_device()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="It needs torch's CPU build.")
def test_so_does_one_that_this_torch_was_not_built_for():
    with pytest.raises(BadInputError, match="Install a CUDA build of torch"):
        choose_device("cuda")
