"""One code path for the CPU and CUDA. Without a GPU, the meta device exposes a tensor made in the wrong place."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from greenroom.quantization import gptq, rounding
from greenroom.quantization.damage import compare, measure_damage
from greenroom.quantization.plan import Scheme
from greenroom.quantization.quantize import quantize_folder
from tests.quantization.models import CPU, QUANTIZING_PROFILES, make_family, read_tensors

pytestmark = pytest.mark.usefixtures("short_texts")

META = torch.device("meta")


class OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not isinstance(result, torch.Tensor) or result.is_meta, f"{function} made a tensor elsewhere"
        return result


def test_the_guard_catches_a_tensor_on_the_wrong_device():
    with OnlyMeta(), pytest.raises(AssertionError, match="elsewhere"):
        torch.arange(3)


@pytest.mark.parametrize("scheme", [Scheme(8), Scheme(8, floating=True)])
def test_rounding_stays_on_its_inputs_device_and_reads_no_value(scheme):
    with OnlyMeta():
        weight = torch.empty(8, 64, dtype=torch.bfloat16, device=META)
        decoded = rounding.decode(*rounding.round_rows(weight, scheme), scheme)
        kl, _ = compare([(rounding.round_activations(decoded.float()), weight.float())] * 2)

    assert kl.shape == (8,)


def test_gptq_stays_on_its_inputs_device_and_reads_no_value():
    with OnlyMeta():
        weight, hessian = torch.empty(8, 96, device=META), torch.empty(96, 96, device=META)
        gptq.accumulate(hessian, (weight * gptq.token_weights(weight[None])[0]).bfloat16(), slice(0, 48))
        weight += gptq.regress(hessian, weight, 0.1)
        feedbacks = [gptq.factor(hessian, 0.1)[0], gptq.no_feedback(96, META)]
        scales = [gptq.search_scales(weight, feedback.costs, 32, torch.bfloat16) for feedback in feedbacks]
        packed = rounding.pack_nibbles(gptq.round_columns([weight, weight], scales, feedbacks)[0])

        assert rounding.decode(packed, scales[0], Scheme(4, 32)).shape == (8, 96)


@pytest.mark.parametrize("profile", QUANTIZING_PROFILES)
@pytest.mark.parametrize("family", ["gemma3_text", "mixtral"])
def test_no_tensor_of_a_whole_run_is_made_on_the_default_device(family, profile, tmp_path, monkeypatch):
    source = make_family(tmp_path / "source", family)
    # The default device is set for one thread only.
    monkeypatch.setattr(
        "greenroom.quantization.workers._in_threads", lambda work, pieces, _: list(map(work, pieces))
    )
    quantize_folder(source, tmp_path / "usual", profile, CPU)

    with META:
        quantize_folder(source, tmp_path / "out", profile, CPU)
        damage = measure_damage(source, tmp_path / "out", CPU)

    assert damage == measure_damage(source, tmp_path / "usual", CPU)


class MetaAsGpu(TorchFunctionMode):
    """Like a GPU, refuses to mix its tensors with the CPU's. What is read back from it is all ones."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            assert all(t.is_meta or not t.dim() for t in tensors), f"{function} mixes devices"
            if function in (torch.Tensor.item, torch.Tensor.__bool__):
                return True
            if function is torch.Tensor.to and args[1:] == ("cpu",):
                return torch.ones(args[0].shape, dtype=args[0].dtype)
        return function(*args, **kwargs or {})


def test_the_guard_catches_a_tensor_that_was_left_on_the_cpu():
    with MetaAsGpu(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, 2, device=META) @ torch.ones(2, 2)


@pytest.mark.parametrize("profile", QUANTIZING_PROFILES)
def test_a_whole_run_moves_every_tensor_to_its_device(profile, tmp_path):
    source = make_family(tmp_path / "source", num_hidden_layers=1, hidden_size=32, intermediate_size=32)

    with MetaAsGpu():
        quantize_folder(source, tmp_path / "out", profile, META)
        measure_damage(source, tmp_path / "out", META)

    assert any(name.endswith("down_proj.weight_scale") for name in read_tensors(tmp_path / "out"))
