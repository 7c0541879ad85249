import pytest
import torch

from greenroom.quantization.codes import round_rows
from greenroom.quantization.schemes import Scheme
from greenroom.serving.embedded.kernels import choice
from greenroom.serving.embedded.kernels.int8 import avx2_one_digit, vnni_one_digit
from greenroom.serving.embedded.kernels.mixing import Packed, energy, mixed_product

ON_X86 = bool(torch.cpu.get_capabilities().get("avx2"))
each_kernel = pytest.mark.parametrize("kernel", [vnni_one_digit, *[avx2_one_digit] * ON_X86])


def errors(found, expected):
    return (found - expected).norm(dim=1) / expected.norm(dim=1)


@each_kernel
@pytest.mark.parametrize("seed", range(6))
def test_rows_of_any_size_come_out_nearly_right(kernel, seed):
    torch.manual_seed(seed)
    columns = (64, 96, 72, 576, 128, 320)[seed]
    weight = torch.randn(700, columns)
    weights = Packed(*round_rows(weight, Scheme(8))) if seed % 2 else weight
    product = mixed_product(weights, energy(torch.randn(32, columns)), kernel)
    rows = torch.randn(9, columns) * 10.0 ** torch.arange(-12, 15, 3)[:, None]
    assert errors(product(rows), rows @ weights[:].T).max() < 0.03
    assert not product(rows * 0).any()


@each_kernel
@pytest.mark.parametrize(("was_in_the_sample", "gain"), [(True, 8), (False, 3)])
def test_a_loud_column_does_not_drown_the_others(kernel, was_in_the_sample, gain):
    torch.manual_seed(0)
    weight, (sample, rows) = torch.randn(96, 256), torch.randn(2, 32, 256)
    weight[:, 7] /= 100
    rows[:, 7] = 100
    if was_in_the_sample:
        sample[:, 7] = 100
    scales = weight.abs().amax(1, keepdim=True) / 127
    unmixed = kernel((weight / scales).round().char(), scales)
    mixed = mixed_product(weight, energy(sample), kernel)
    expected = rows @ weight.T
    assert errors(mixed(rows), expected).mean() * gain < errors(unmixed(rows), expected).mean()


@each_kernel
def test_a_row_that_is_not_a_number_spoils_only_itself(kernel):
    torch.manual_seed(0)
    rows = torch.randn(3, 64)
    product = mixed_product(torch.randn(48, 64), energy(rows), kernel)
    expected = product(rows)
    rows[1, 5] = torch.nan
    found = product(rows)
    assert found[1].isnan().all() and torch.equal(found[::2], expected[::2])


def test_a_kernel_that_is_gone_gives_way_to_the_next(monkeypatch):
    def gone(codes, scales):
        return lambda rows: torch.ops.quantized.no_such_kernel(rows)

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"first": True, "second": True})
    monkeypatch.setattr(choice, "ONE_DIGIT_KERNELS", {"first": gone})
    weight, rows = torch.randn(48, 64), torch.randn(2, 64)
    assert choice.one_digit_product(weight, energy(rows)) is None
    choice.ONE_DIGIT_KERNELS["second"] = vnni_one_digit
    assert errors(choice.one_digit_product(weight, energy(rows))(rows), rows @ weight.T).max() < 0.03
