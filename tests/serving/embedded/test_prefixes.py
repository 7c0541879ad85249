import random

import pytest

from greenroom.serving.engine import Sampling
from tests.serving.running import generate, load_engine
from tests.support.tiny_models import make_chat_model

FIRST, OTHER = (random.Random(seed).choices(range(3, 300), k=60) for seed in (1, 2))
NEXT_TURN = FIRST[:55] + OTHER[:20]


def ask(loaded, prompt, salt=None):
    """The candidates, and how many of the prompt's tokens had to be read."""
    engine, runner = loaded
    runner.passes.clear()
    [candidates] = generate(engine, (prompt, Sampling(n=3, max_tokens=8, seed=1, cache_salt=salt)))
    return candidates, sum(len(f.tokens) for feeds in runner.passes for f in feeds if f.candidates is None)


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("mistral", {"sliding_window": 8})])
def test_a_next_turn_reads_only_what_is_new_and_gets_the_same_replies(tmp_path, family, config):
    folder = make_chat_model(tmp_path, family, initializer_range=0.2, **config)
    caching, forgetful = load_engine(folder), load_engine(folder, prefix_bytes=0)
    for prompt, new in ((FIRST, 60), (NEXT_TURN, 20), (NEXT_TURN, 1), (FIRST[:10], 1), (FIRST[:1], 1)):
        candidates, read = ask(caching, prompt)
        assert (read, ask(forgetful, prompt)) == (new, (candidates, len(prompt)))


def test_prompts_with_different_salts_share_nothing(artifact):
    loaded = load_engine(artifact)
    assert [ask(loaded, FIRST, salt)[1] for salt in ("a", "b", None, "a", None)] == [60, 60, 60, 1, 1]


def test_beyond_its_bound_the_prompt_needed_longest_ago_goes(artifact):
    config = load_engine(artifact)[1].real._model.config
    per_token = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    loaded = load_engine(artifact, prefix_bytes=per_token * 130)
    assert [ask(loaded, FIRST, salt)[1] for salt in "abacab"] == [60, 60, 1, 60, 1, 60]
