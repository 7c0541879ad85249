import pytest
import torch

from greenroom.checkpoints.headers import TensorSpec
from greenroom.quantization import gptq
from greenroom.quantization.calibration import Input
from tests.quantization.models import CPU

COLUMNS, GROUP = 160, 32


def problem(seed, tokens=2000):
    """A weight, and correlated inputs of uneven activity."""
    torch.manual_seed(seed)
    mixing = torch.eye(COLUMNS) * 0.3 + torch.randn(COLUMNS, 12) @ torch.randn(12, COLUMNS) / 12
    return torch.randn(24, COLUMNS), torch.randn(tokens, COLUMNS) @ mixing * torch.rand(COLUMNS).add(0.2)


def input_for(inputs):
    hessian = torch.zeros(COLUMNS, COLUMNS)
    for top in range(0, COLUMNS, 48):
        for part in inputs.split(700):
            gptq.accumulate(hessian, part, slice(top, top + 48))
    return Input([TensorSpec("up_proj.weight", "F32", (24, COLUMNS))], hessian, len(inputs))


def rounded(weight, feedback):
    scale = gptq.search_scales(weight, feedback.costs, GROUP, torch.bfloat16)
    (codes,) = gptq.round_columns([weight], [scale], [feedback])
    return codes, scale.repeat_interleave(GROUP, dim=1)


def output_error(weight, inputs, feedback):
    codes, steps = rounded(weight, feedback)
    return (inputs @ (codes * steps - weight).T).square().mean()


@pytest.mark.parametrize("seed", range(3))
def test_the_codes_are_those_of_the_papers_slow_form(seed):
    weight, inputs = problem(seed)
    feedback, worked = gptq.factor(input_for(inputs).hessian, damping=0.0)
    codes, steps = rounded(weight, feedback)

    hessian, remaining = (inputs.T @ inputs).double(), weight.double()
    inverse, expected = hessian.inverse(), torch.empty_like(codes)
    for column in hessian.diagonal().argsort(descending=True):
        expected[:, column] = (remaining[:, column] / steps[:, column]).round().clamp(-8, 7)
        shares = inverse[column] / inverse[column, column]
        remaining -= torch.outer(remaining[:, column] - expected[:, column] * steps[:, column], shares)
        inverse -= torch.outer(inverse[:, column], shares)

    assert worked
    assert (codes == expected).all(dim=1).float().mean() > 0.9  # One near tie changes the rest of its row.


@pytest.mark.parametrize("seed", range(3))
def test_feedback_beats_plain_rounding_on_unseen_inputs(seed):
    weight, inputs = problem(seed)
    plain = output_error(weight, inputs[1000:], gptq.no_feedback(COLUMNS, CPU))

    assert output_error(weight, inputs[1000:], input_for(inputs[:1000]).feedback()) < plain / 3


def test_a_hessian_from_bfloat16_inputs_does_as_well():
    _, inputs = problem(0)
    weight = torch.randn(4000, COLUMNS)  # With few rows, the luck of rounding is worth 5%.
    exact, rough = (input_for(inputs[:1000].to(dtype)) for dtype in (torch.float32, torch.bfloat16))

    errors = [output_error(weight, inputs[1000:], input_.feedback()) for input_ in (exact, rough)]

    assert errors[1] < 1.02 * errors[0]


def test_searched_scales_beat_those_that_cover_each_group():
    weight, _ = problem(0)
    codes, steps = rounded(weight, gptq.no_feedback(COLUMNS, CPU))
    covering = (weight.view(24, -1, GROUP).abs().amax(-1) / 7.5).repeat_interleave(GROUP, dim=1)

    assert (steps > 0).all()
    assert torch.equal(codes, (weight / steps).round().clamp(-8, 7).to(torch.int8))
    baseline = (weight / covering).round().clamp(-8, 7) * covering
    assert (codes * steps - weight).square().sum() < 0.85 * (baseline - weight).square().sum()


def test_weights_that_share_the_loop_do_not_affect_each_other():
    weights, feedbacks = zip(*((w, input_for(x).feedback()) for w, x in map(problem, range(3))), strict=True)
    scales = [
        gptq.search_scales(w, f.costs, GROUP, torch.bfloat16) for w, f in zip(weights, feedbacks, strict=True)
    ]

    together = gptq.round_columns(weights, scales, feedbacks)

    for codes, weight, feedback in zip(together, weights, feedbacks, strict=True):
        assert (codes == rounded(weight, feedback)[0]).all(dim=1).float().mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_regression_finds_the_weight_that_made_the_targets(seed):
    weight, inputs = problem(seed)
    inputs += 0.2 * torch.randn_like(inputs)  # So that no direction is too faint for float32.
    hessian, products = input_for(inputs).hessian, weight @ inputs.T @ inputs

    torch.testing.assert_close(gptq.regress(hessian, products, 0.0), weight, atol=0.02, rtol=0)
    assert gptq.regress(hessian, products, 10.0).norm() < weight.norm() / 2


@pytest.mark.parametrize(("hessian", "product"), [(0, 1), (torch.nan, 1), (1, torch.inf)])
def test_a_regression_without_a_solution_changes_nothing(hessian, product):
    assert not gptq.regress(torch.eye(4) * hessian, torch.full((2, 4), float(product)), 0.1).any()


def test_tokens_count_the_same_but_for_the_first_of_a_sequence():
    torch.manual_seed(0)
    states = torch.randn(1, 100, 8) * torch.logspace(4, -2, 100)[:, None]

    in_sequence, routed = ((each * gptq.token_weights(each)).norm(dim=-1) for each in (states, states[0]))

    torch.testing.assert_close(in_sequence, torch.tensor([[4.0] + [1.0] * 99]))
    torch.testing.assert_close(routed, torch.ones(100))


def test_a_singular_hessian_with_dead_columns_keeps_every_weight():
    weight, inputs = problem(0, tokens=5)
    inputs[:, :40] = 0
    weight[3] = 0

    codes, steps = rounded(weight, input_for(inputs).feedback())

    assert torch.equal(codes[:, :40].float(), (weight / steps).round().clamp(-8, 7)[:, :40])
    assert not codes[3].any()
    assert (codes * steps - weight).square().mean() < 0.02


def test_damping_rises_until_cholesky_accepts(caplog):
    input_ = input_for(problem(0)[1])
    input_.hessian[1, 0] = 3 * input_.hessian.diagonal().max()
    assert not gptq.factor(input_.hessian, 0.3)[1]

    assert input_.feedback().lower.tril(-1).any()
    assert not caplog.records


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0])
def test_a_hopeless_hessian_is_rounded_plainly_with_a_warning(value, caplog):
    input_ = input_for(problem(0)[1])
    input_.hessian.fill_(value)

    assert torch.equal(input_.feedback().lower, torch.eye(COLUMNS))
    assert "up_proj.weight cannot be factored" in caplog.text
