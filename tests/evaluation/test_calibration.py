import math

import numpy as np
import pytest
from scipy.special import log_softmax

from greenroom.evaluation.measures.loss import calibrated_bits, relative_change
from greenroom.serving.engine import Prediction

RNG = np.random.default_rng(0)
# A language whose words follow Zipf's law, in another order and more or less steeply at each place.
LOGITS = RNG.permuted(-RNG.uniform(1, 2, (1200, 1)) * np.log(np.arange(1, 1001)), axis=1)
TOKENS = (LOGITS + RNG.gumbel(size=LOGITS.shape)).argmax(axis=1)


def bits(logits):
    logprobs = log_softmax(logits, axis=1)
    ranks = (logprobs >= logprobs[np.arange(len(TOKENS)), TOKENS, None]).sum(axis=1)
    tops = -np.sort(-logprobs, axis=1)[:, :20]
    tokens = [Prediction(int(rank), tuple(top)) for rank, top in zip(ranks, tops, strict=True)]
    return calibrated_bits([tokens[start : start + 20] for start in range(0, len(tokens), 20)])


def test_it_is_close_to_the_plain_loss_of_a_model_that_is_rightly_sure():
    plain = -log_softmax(LOGITS, axis=1)[np.arange(len(TOKENS)), TOKENS].sum() / math.log(2)
    assert sum(bits(LOGITS)) == pytest.approx(plain, rel=0.04)


@pytest.mark.parametrize("sureness", [0.3, 1.6, 20])
def test_no_temperature_changes_it(sureness):
    assert bits(sureness * LOGITS) == pytest.approx(bits(LOGITS), rel=1e-3)


def test_a_model_that_ranks_words_worse_has_a_higher_one():
    change, (low, _) = relative_change(bits(LOGITS + RNG.normal(0, 1.5, LOGITS.shape)), bits(LOGITS))
    assert 0.1 < low < change


def test_a_model_that_knows_nothing_has_a_finite_one():
    assert sum(bits(np.zeros_like(LOGITS))) / len(TOKENS) > math.log2(1000)


def test_the_interval_holds_the_true_change_in_95_of_100():
    rng, held = np.random.default_rng(1), 0
    for _ in range(1000):
        theirs = rng.gamma(3, 30, 64)
        _, (low, high) = relative_change(theirs * rng.normal(1.05, 0.15, 64), theirs)
        held += low <= 0.05 <= high
    assert 925 < held < 970
