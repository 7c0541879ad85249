import json
import shutil

import numpy as np
import pytest
import torch

from greenroom.errors import GreenroomError
from greenroom.formats.profiles import PROFILES
from greenroom.quantization.chats import DamageText
from greenroom.quantization.damage import compare, kl_interval, measure_damage
from greenroom.quantization.quantize import quantize_folder
from tests.quantization.models import CPU, QUANTIZING_PROFILES, edit_tensors, make_family

pytestmark = pytest.mark.usefixtures("short_texts")


@pytest.fixture(params=QUANTIZING_PROFILES)
def profile(request):
    return request.param


@pytest.fixture
def source(tmp_path):
    return make_family(tmp_path / "source", initializer_range=0.15)


@pytest.fixture
def out(source, profile, tmp_path):
    quantize_folder(source, tmp_path / "out", profile, CPU)
    assert measure_damage(source, tmp_path / "out", CPU).kl < PROFILES[profile].max_damage_kl
    return tmp_path / "out"


def test_the_gate_catches_the_wrong_axis(source, out, profile, tmp_path):
    def transpose_square_weights(tensors):
        tensors.update({n: t.T for n, t in tensors.items() if n.endswith(("q_proj.weight", "o_proj.weight"))})

    edit_tensors(transposed := shutil.copytree(source, tmp_path / "transposed"), transpose_square_weights)
    quantize_folder(transposed, out, profile, CPU)

    assert measure_damage(source, out, CPU).kl > PROFILES[profile].max_damage_kl


def test_the_gate_catches_any_one_shard_swapped_for_another_models(source, out, profile, tmp_path):
    other = make_family(tmp_path / "other", initializer_range=0.15, seed=1)
    quantize_folder(other, tmp_path / "others", profile, CPU)
    shards = sorted(out.glob("*.safetensors"))
    assert len(shards) > 1

    for shard in shards:
        own = shard.read_bytes()
        shutil.copy(tmp_path / "others" / shard.name, shard)
        assert measure_damage(source, out, CPU).kl > PROFILES[profile].max_damage_kl
        shard.write_bytes(own)


def test_scales_along_the_wrong_axis_are_an_error(source, out):
    edit_tensors(
        out, lambda tensors: tensors.update({n: t.T for n, t in tensors.items() if n.endswith("_scale")})
    )

    with pytest.raises(GreenroomError, match=r"no model\.layers\.0\..*weight_scale of shape"):
        measure_damage(source, out, CPU)


def test_logits_that_are_not_finite_are_an_error(source, out):
    edit_tensors(
        out, lambda tensors: [t.fill_(torch.inf) for n, t in tensors.items() if n.endswith("_scale")]
    )

    with pytest.raises(GreenroomError, match="not finite"):
        measure_damage(source, out, CPU)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_the_config_does_not_choose_the_attention_code(source, key):
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {key: "no_such_attention"}))

    assert measure_damage(source, source, CPU).kl == 0


def test_a_model_does_not_differ_from_itself(source):
    damage = measure_damage(source, source, CPU)

    assert (damage.kl, damage.interval, damage.top1_agreement) == (0, (0, 0), 1)
    assert damage.original_accuracy < 0.05  # Its weights are random.


@pytest.mark.parametrize("width", [1, 7, 100])
def test_slices_of_the_vocabulary_give_what_the_whole_gives(width):
    torch.manual_seed(width)
    original = torch.randn(50, 100) * 30
    quantized = original + torch.randn(50, 100) * 5

    kl, likeliest = compare(zip(original.split(width, dim=1), quantized.split(width, dim=1), strict=True))

    p, q = original.double().log_softmax(-1), quantized.double().log_softmax(-1)
    torch.testing.assert_close(kl, (p.exp() * (p - q)).sum(-1), atol=1e-5, rtol=1e-4)
    assert torch.equal(likeliest, torch.stack((p.argmax(-1), q.argmax(-1))))


def test_the_rest_of_a_text_is_read_only_where_the_first_look_leaves_the_bound_open(source, tmp_path):
    quantize_folder(source, out := tmp_path / "out", "s0", CPU)
    text = DamageText.from_data([{"role": "user", "content": str(7 ** (n + 20))}] for n in range(40))

    first = measure_damage(source, out, CPU, text, bound=1)
    second = measure_damage(source, out, CPU, text, bound=first.kl)

    assert [each.chats + each.unread_chats for each in (first, second)] == [40, 40]
    assert (first.unread_chats > 0, second.unread_chats) == (True, 0)
    assert first.interval[0] < second.kl < first.interval[1]
    assert measure_damage(source, out, CPU, text, bound=0) == first


@pytest.mark.parametrize("chats", [12, 20])
def test_the_interval_covers_the_mean_of_skewed_chats(chats):
    rng, runs, spread = np.random.default_rng(chats), 150, 0.6
    truth, below, above = np.exp(spread**2 / 2), 0, 0
    for _ in range(runs):
        tokens = rng.integers(20, 125, chats)
        low, high = kl_interval(tokens * rng.lognormal(0, spread, chats), tokens)
        below, above = below + (high < truth), above + (low > truth)
        assert 0.1 < low < high < 30

    assert max(below, above) <= 0.025 * runs + 1


@pytest.mark.parametrize("kl", [[1.0] * 12, [0.0] * 11 + [1.0], [1e-9] * 11 + [1e3], [1.0], [0.0, 1.0]])
def test_the_interval_is_finite_and_holds_the_estimate_whatever_the_chats(kl):
    low, high = kl_interval(np.array(kl), np.ones(len(kl)))

    assert min(kl) <= low <= np.mean(kl) <= high <= max(kl)
