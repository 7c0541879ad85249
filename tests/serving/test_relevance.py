import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from greenroom.serving.classifier import Classifier
from greenroom.serving.loading import load_reward_model
from greenroom.serving.relevance import last_line_said
from greenroom.serving.spec import DEFAULT_REWARD_MODEL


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
