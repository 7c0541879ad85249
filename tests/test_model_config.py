import pytest
import transformers

from greenroom.model_config import context_length


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (transformers.LlamaConfig(max_position_embeddings=300), 300),
        (transformers.GPT2Config(n_positions=300), 300),
        (transformers.MptConfig(max_seq_len=300), 300),
        (transformers.Gemma3Config(text_config={"max_position_embeddings": 300}), 300),
        (transformers.BloomConfig(), None),
    ],
    ids=["llama", "gpt2", "mpt", "gemma3", "bloom"],
)
def test_the_context_is_found_under_each_familys_name(config, expected):
    assert context_length(config.to_dict()) == expected
