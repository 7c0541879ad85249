import pytest

from greenroom.errors import BadInputError
from greenroom.submission.generation import Generation
from greenroom.targets.vllm import Footprint

GIB = 2**30
KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SMOL = dict(zip(KEYS, (576, 1536, 30, 9, 3), strict=True), max_position_embeddings=8192)
MEDIUM = dict(zip(KEYS, (5120, 32768, 40, 32, 8), strict=True), head_dim=128, max_position_embeddings=32768)
LARGE = dict(zip(KEYS, (8192, 28672, 80, 64, 8), strict=True), max_position_embeddings=8192)


def footprint(config, weights_gb, profile="s0", **generation):
    return Footprint.of(config, round(weights_gb * 1e9), Generation(**generation), profile)


@pytest.mark.parametrize(
    ("config", "weights_gb", "gpu_gib", "gpus"),
    [(SMOL, 0.2, 15, 1), (MEDIUM, 14, 22, 1), (MEDIUM, 25, 22, 2), (LARGE, 141, 79, 2), (LARGE, 141, 44, 4)],
)
def test_it_gets_the_fewest_gpus_that_hold_weights_and_cache(config, weights_gb, gpu_gib, gpus):
    assert footprint(config, weights_gb).gpus_needed("a GPU", gpu_gib * GIB, 1, 8) == gpus


def test_the_cache_is_of_ten_chats_and_the_context_of_at_least_one():
    assert footprint({"text_config": MEDIUM}, 1).cache_bytes == 10 * (1024 + 8 * 64) * 40 * 8 * 128 * 2 * 2
    assert (footprint(MEDIUM, 1).context, footprint(MEDIUM, 1, max_input_tokens=8000).context) == (4096, 8064)
    assert footprint({"n_head": 12, "n_positions": 1024}, 1, max_input_tokens=960).context == 1024


def test_a_split_divides_the_heads_and_q4s_groups():
    def splits(config, profile):
        return [gpus for gpus in range(1, 10) if footprint(config, 1, profile).splits_over(gpus)]

    assert (splits(SMOL, "s0"), splits(SMOL, "q4")) == ([1, 3, 9], [1, 3])
    odd_width = LARGE | {"intermediate_size": 86 * 128}
    assert (splits(odd_width, "s0"), splits(odd_width, "q4")) == ([1, 2, 4, 8], [1, 2])


def test_what_cannot_fit_or_be_split_is_refused_with_the_figures():
    with pytest.raises(
        BadInputError, match=r"does not fit on L4. Split over 4, .* 38.7 GB on each, of 21.3 GB"
    ):
        footprint(LARGE, 141).gpus_needed("L4", 22 * GIB, 1, 4)
    with pytest.raises(BadInputError, match="must divide its 9 attention heads"):
        footprint(SMOL, 1).gpus_needed("L4", 22 * GIB, 2, 2)
