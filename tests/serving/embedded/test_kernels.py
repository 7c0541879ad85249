from dataclasses import replace

import pytest
import torch

from greenroom.quantization.plan import Scheme
from greenroom.quantization.rounding import decode
from greenroom.serving.embedded import kernels
from greenroom.serving.embedded.kernels import (
    Stack,
    StackedLinear,
    avx2_product,
    decoding_product,
    int4_product,
    vnni_product,
)

S0, Q4 = Scheme(8), Scheme(4, 32)
ON_X86 = bool(torch.cpu.get_capabilities().get("avx2"))
HAS_VNNI = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_vnni", "avx_vnni"))


def stored(scheme, rows=48, columns=128):
    torch.manual_seed(0)
    packed = torch.randint(-(2**31), 2**31, (rows, columns * scheme.bits // 32), dtype=torch.int32)
    # The extreme codes are where a kernel overflows.
    packed[0], packed[1] = 0, -1
    return packed, torch.rand(rows, columns // (scheme.group_size or columns)).bfloat16().float()


@pytest.mark.parametrize(
    ("make", "scheme", "bits"),
    [
        *[(vnni_product, S0, 16)] * HAS_VNNI,
        *[(avx2_product, S0, 13.9), (int4_product, Q4, 7)] * ON_X86,
        (lambda *weights: decoding_product(*weights, S0), S0, 20),
        (lambda *weights: decoding_product(*weights, Q4), Q4, 20),
    ],
)
def test_a_product_is_right_to_so_many_bits_of_its_input(make, scheme, bits):
    weights, rows = stored(scheme), torch.randn(6, 128)
    rows[0], rows[1], rows[2], rows[3, 7] = 0, 1, -1, 3000
    weight = decode(*weights, scheme).double()
    error = make(*weights)(rows) - rows.double() @ weight.T
    assert (error.abs() <= rows.abs().amax(-1, keepdim=True) * 2**-bits * weight.abs().sum(1)).all()


def test_8_bit_weights_get_the_fastest_kernel_that_the_cpu_has():
    weights, rows = stored(S0), torch.randn(6, 128)
    chosen = kernels.integer_product(*weights, S0)
    assert bool(chosen) == ON_X86
    if chosen:
        fastest = vnni_product if HAS_VNNI else avx2_product
        assert torch.equal(chosen(rows), fastest(*weights)(rows))


def test_decoding_in_blocks_makes_no_tensor_on_another_device(monkeypatch):
    monkeypatch.setattr("greenroom.serving.embedded.kernels._WEIGHTS_AT_A_TIME", {"meta": 1000})
    product = decoding_product(*(tensor.to("meta") for tensor in stored(Q4)), Q4)
    assert product(torch.empty(3, 128, device="meta")).shape == (3, 48)


def _gone(packed, scales):
    return torch.ops.quantized.no_such_kernel(packed)


def _sound(packed, scales):
    return decoding_product(packed, scales, S0)


@pytest.mark.parametrize("broken", [_gone, lambda packed, scales: _sound(packed, scales * 1.01)])
def test_a_kernel_that_is_gone_or_wrong_gives_way_to_the_next(monkeypatch, broken):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": True})
    weights, rows, sound = stored(S0), torch.randn(2, 128), replace(kernels.KERNELS[0], make=_sound)
    monkeypatch.setattr(kernels, "KERNELS", [replace(sound, make=broken)])
    assert kernels.integer_product(*weights, S0) is None
    kernels.KERNELS.append(sound)
    assert torch.equal(kernels.integer_product(*weights, S0)(rows), _sound(*weights)(rows))


def test_a_kernel_that_is_wrong_only_on_large_weights_is_not_used_on_small_ones(monkeypatch):
    def saturating(packed, scales):
        return _sound(packed.view(torch.uint8).clamp(64, 192).view(torch.int32), scales)

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": True})
    monkeypatch.setattr(kernels, "KERNELS", [replace(kernels.KERNELS[0], make=saturating)])
    small = torch.randint(100, 156, (48, 128), dtype=torch.uint8).view(torch.int32), torch.ones(48, 1)
    assert torch.equal(saturating(*small)(torch.eye(128)), _sound(*small)(torch.eye(128)))
    assert kernels.integer_product(*small, S0) is None


def test_only_weights_that_16_bits_can_hold_are_narrowed():
    weight = torch.randn(48, 128)
    assert kernels.float_product(weight) is None
    assert kernels.float_product(weight.bfloat16().float() * 2**20) is None
    assert bool(kernels.float_product(weight.bfloat16().float())) == ON_X86


@pytest.mark.parametrize("same_input", [True, False])
def test_each_layer_of_a_stack_gets_its_own_part(same_input):
    weights, biases, inputs = torch.randn(2, 6, 8), torch.randn(2, 6), torch.randn(2, 2, 5, 8)
    stack = Stack(lambda rows: rows @ weights.flatten(0, 1).T, [6, 6])
    for index, given in enumerate([inputs[0]] * 2 if same_input else inputs):
        expected = given @ weights[index].T + biases[index]
        torch.testing.assert_close(StackedLinear(stack, index, biases[index])(given), expected)
