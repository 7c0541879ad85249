import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from greenroom.errors import BadInputError, TransientError
from greenroom.serving.reward_models import Classifier
from tests.support.tiny_models import make_classifier, make_tokenizer


def scorer(folder):
    classifier = Classifier(str(folder), torch.device("cpu"), ThreadPoolExecutor(1))
    return lambda context, *candidates: asyncio.run(classifier.score(context, candidates))


def test_it_reads_the_last_256_tokens(tiny_reward_model):
    model = AutoModelForSequenceClassification.from_pretrained(tiny_reward_model)
    context = "".join(map(str, range(200)))
    ids = AutoTokenizer.from_pretrained(tiny_reward_model).encode(context + "Hello there")
    assert len(ids) > 400
    expected = model(torch.tensor([ids[-256:]])).logits.item()
    assert scorer(tiny_reward_model)(context, "Hello there") == pytest.approx([expected], abs=1e-5)


def test_with_several_labels_the_last_is_the_good_one(tmp_path):
    (score,) = scorer(make_classifier(tmp_path, ("bad", "good"), bias=[50, 0]))("Hi", "Hello")
    assert score == pytest.approx(-50, abs=5)


def test_a_decoder_without_a_pad_token_scores_a_batch_as_it_scores_each_alone(tmp_path):
    tokenizer = make_tokenizer(None)
    tokenizer.pad_token = None
    tokenizer.save_pretrained(tmp_path)
    config = AutoConfig.for_model("gpt2", vocab_size=384, n_embd=16, n_layer=1, n_head=2, num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    score, replies = scorer(tmp_path), ["Yes", "Tell me more about dragons"]
    assert score("Hi", *replies) == pytest.approx([score("Hi", reply)[0] for reply in replies], abs=1e-5)


def test_a_model_without_a_trained_head_is_refused(tiny_model):
    with pytest.raises(BadInputError, match="not a trained sequence classifier"):
        scorer(tiny_model)


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="Cannot load the reward model"):
        scorer(tmp_path / "absent")


@pytest.mark.parametrize(("status", "kind"), [(503, TransientError), (None, BadInputError)])
def test_an_outage_of_the_hub_is_transient_and_a_model_that_it_lacks_is_not(hub, monkeypatch, status, kind):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The Hub's client has retries of its own.
    hub.fail("org/absent-reward", status, times=float("inf"))
    with pytest.raises(kind, match="org/absent-reward"):
        scorer("org/absent-reward")
