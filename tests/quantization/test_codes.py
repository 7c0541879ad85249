import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

from greenroom.quantization import rounding
from greenroom.quantization.plan import Scheme

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def rows_of_every_size(dtype):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(40, 64, generator=generator) * torch.logspace(-7, 3, 40).unsqueeze(1)
    weight[5] = 0
    return weight.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_8_bit_codes_are_the_nearest_as_compressed_tensors_unpacks_them(dtype):
    weight = rows_of_every_size(dtype)

    packed, scale = rounding.round_rows(weight, Scheme(8))

    unpacked = unpack_from_int32(packed, 8, weight.shape)
    assert (scale > 0).all()
    assert torch.equal(scale, scale.bfloat16().to(dtype))
    assert (unpacked - weight.double() / scale).abs().max() <= 1  # Only a row's largest can be clipped.
    assert (unpacked - (weight.double() / scale).clamp(-128, 127)).abs().max() <= 0.5001
    assert torch.equal(rounding.decode(packed, scale, Scheme(8)), unpacked * scale)
    assert torch.equal(weight, rows_of_every_size(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_fp8_keeps_three_bits_of_mantissa_and_never_overflows(dtype):
    weight = rows_of_every_size(dtype)

    stored, scale = rounding.round_rows(weight, Scheme(8, floating=True))

    error = (stored.double() * scale - weight).abs()
    assert (error <= weight.double().abs() / 16 + scale.double() / 512).all()


def test_nibbles_are_packed_as_compressed_tensors_packs_them():
    values = torch.randint(-8, 8, (64, 6), generator=torch.Generator().manual_seed(0), dtype=torch.int8).T

    packed = rounding.pack_nibbles(values)

    assert torch.equal(unpack_from_int32(packed, 4, values.shape), values)
    scale = torch.tensor([[1.0, 3.0]]).expand(6, 2)
    assert torch.equal(
        rounding.decode(packed, scale, Scheme(4, 32)), values * scale.repeat_interleave(32, dim=1)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_rows_scale(dtype, bad):
    weight = torch.ones(2, 8, dtype=dtype)
    weight[1, 3] = bad

    assert rounding.round_rows(weight, Scheme(8))[1].isfinite().flatten().tolist() == [True, False]
