import pytest
import torch

from greenroom.system.devices import fastest_dtype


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
