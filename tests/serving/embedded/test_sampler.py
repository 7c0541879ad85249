import random

import pytest
import torch
from scipy.stats import chisquare

from greenroom.serving.embedded.sampler import KEY_BITS, adjust, draw
from greenroom.serving.engine import Sampling

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15])


def keys(count):
    rng = random.Random(0)
    return [rng.getrandbits(KEY_BITS) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"top_k": 99}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        ({"temperature": 1e-40}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-60}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
        # Each later filter sees what the earlier ones left.
        ({"min_p": 0.3, "temperature": 0.5}, [0, 0.16, 0, 0.09, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0.4, 0, 0.3, 0]),
    ],
)
def test_tokens_follow_the_distribution(settings, weights):
    draws = 20_000
    logits = PROBABILITIES.log().expand(draws, -1)
    tokens = draw(logits, Sampling(**settings), keys(draws))
    expected = torch.tensor(weights) / sum(weights)
    standard_error = (expected * (1 - expected) / draws).sqrt()
    assert ((tokens.bincount(minlength=5) / draws - expected).abs() <= 4 * standard_error).all()


def test_a_long_tail_of_tokens_gets_its_share():
    draws, weights = 20_000, 1 / torch.arange(1, 501)
    counts = draw(weights.log().expand(draws, -1), Sampling(), keys(draws)).bincount(minlength=500)
    assert chisquare(counts, weights.double() / weights.double().sum() * draws).pvalue > 0.001


@pytest.mark.parametrize("top_k", [0, 40])
def test_rounding_seldom_changes_a_seeded_token(top_k):
    """Drawn against the running sum of the weights, 7% and 23% of these would change."""
    draws, generator = 5000, torch.Generator().manual_seed(0)
    logits, noise = torch.randn(2, draws, 200, generator=generator)
    before, after = (
        draw(each, Sampling(top_k=top_k), keys(draws)) for each in (logits, logits + noise / 100)
    )
    assert (before != after).float().mean() < 0.03


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1}, [2, 1, -3, 2]),
        ({"frequency_penalty": 1}, [2, 0, -3, 2]),
        ({"repetition_penalty": 2}, [1, 1, -4, 2]),
        ({"logit_bias": {3: 5}}, [2, 2, -2, 7]),
        ({"min_tokens": 4}, [2, 2, -2, -torch.inf]),
        ({"min_tokens": 3}, [2, 2, -2, 2]),
    ],
)
def test_penalties_count_the_output_and_only_repetition_the_prompt_too(settings, expected):
    logits = adjust(torch.tensor([[2.0, 2, -2, 2]]), Sampling(**settings), [0], [[1, 1, 2]], end_tokens={3})
    assert logits.tolist() == [expected]
