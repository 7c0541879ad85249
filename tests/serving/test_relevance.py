import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from greenroom.pipeline.preflight.judges import reward_problems
from greenroom.serving.loading import load_reward_model
from greenroom.serving.reward_models import Classifier, Relevance, last_line_said
from greenroom.serving.spec import DEFAULT_REWARD_MODEL
from tests.support.tiny_models import make_tokenizer


@pytest.mark.parametrize(
    "context",
    [
        "Ana keeps bees.\nAna: Hello.\nJo: Is it 10:30 yet?\nAna: ",
        "Jo: Hello.\nIs it 10:30 yet?\n\nAna:",
        "<|im_start|>user\nIs it 10:30 yet?<|im_end|>\n<|im_start|>assistant\n",
    ],
)
def test_the_last_line_is_found_without_speaker_or_markup(context):
    assert last_line_said(context) == "Is it 10:30 yet?"


def test_a_model_with_a_head_is_a_classifier(tiny_reward_model):
    assert isinstance(load_reward_model(str(tiny_reward_model), torch.device("cpu"), None), Classifier)


def test_an_embedding_model_that_names_its_pretraining_head_is_one_all_the_same(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.MPNetConfig(vocab_size=384, **sizes)
    transformers.MPNetForMaskedLM(config).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)

    assert reward_problems(str(tmp_path)) == []
    reward = load_reward_model(str(tmp_path), torch.device("cpu"), None)
    assert isinstance(reward, Relevance)
    assert len(asyncio.run(reward.score("Jo: Hello.", ["Hi.", "No."]))) == 2


@pytest.mark.real_model
def test_the_default_puts_an_answer_before_a_change_of_subject_and_both_before_a_parrot():
    reward = load_reward_model(DEFAULT_REWARD_MODEL, torch.device("cpu"), ThreadPoolExecutor(1))
    asked = "What do you like to cook on Sundays?"
    replies = [
        "Usually a big pot of lentil soup.",
        "My car needs new tyres.",
        "So, what do you like cooking on Sundays?",
        asked,
    ]
    scores = asyncio.run(reward.score(f"User: {asked}\nBot: ", replies))
    assert scores == sorted(scores, reverse=True)
