import pytest
import transformers

from greenroom.checkpoints.config import context_length


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (transformers.LlamaConfig(max_position_embeddings=300), 300),
        (transformers.GPT2Config(n_positions=300), 300),
        (transformers.MptConfig(max_seq_len=300), 300),
        (transformers.Gemma3Config(text_config={"max_position_embeddings": 300}), 300),
        (transformers.RwkvConfig(context_length=300), 300),
        (transformers.KimiLinearConfig(model_max_length=300), 300),
        (transformers.BloomConfig(), None),
    ],
    ids=["llama", "gpt2", "mpt", "gemma3", "rwkv", "kimi", "bloom"],
)
def test_the_context_is_found_under_each_familys_name(config, expected):
    assert context_length(config.to_dict()) == expected


@pytest.mark.parametrize("value", ["2k", [2048], float("inf"), float("nan"), -1, 0, None])
def test_what_is_no_length_says_nothing(value):
    assert context_length({"seq_length": value, "text_config": value}) is None
