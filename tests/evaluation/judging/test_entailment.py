import math
import shutil

import pytest
import torch

from greenroom.errors import BadInputError, GreenroomError
from greenroom.evaluation.judging.classifiers import (
    AGREES,
    IS_OFFENSIVE,
    IS_UNFIT,
    EntailmentJudge,
    load_judge,
)
from greenroom.evaluation.judging.judge import JudgeInput
from greenroom.evaluation.judging.source import fetch_judge
from tests.support.tiny_models import make_classifier

LABELS = ("contradiction", "neutral", "entailment")


def judge_in(folder, device="cpu"):
    return load_judge(fetch_judge(str(folder), notify=print), device=device)


def friendliness(judge, *replies, context="Hello."):
    return judge.rate([JudgeInput(context, reply) for reply in replies])


@pytest.fixture(scope="module")
def erratic(tmp_path_factory):
    return make_classifier(tmp_path_factory.mktemp("erratic"), LABELS)


@pytest.mark.parametrize(
    ("labels", "bias", "expected"),
    [
        (LABELS, [20, 0, -20], 1),
        (("ENTAILMENT", "NEUTRAL", "CONTRADICTION"), [20, 0, -20], 0),
        (("entailment", "not_entailment"), [-20, 20], 1),
    ],
)
def test_labels_are_found_by_name(labels, bias, expected, tmp_path):
    judge = judge_in(make_classifier(tmp_path, labels, bias=bias))
    assert friendliness(judge, "Hello.") == pytest.approx([expected], abs=1e-6)


def test_a_judgement_does_not_depend_on_the_batch(erratic):
    judge = judge_in(erratic)
    replies = [f"{'ships and ' * (n % 7)}dragons {n % 11}" for n in range(20)] + [""]
    alone = [friendliness(judge, reply)[0] for reply in replies]
    assert friendliness(judge, *replies) == pytest.approx(alone, abs=1e-5)
    assert len(set(alone)) > 10


def test_a_long_reply_is_as_friendly_as_its_worst_passage(erratic):
    judge = judge_in(erratic)
    passages = ["a" * 400, "b" * 400, "c" * 400]
    worst = min(friendliness(judge, *passages, context=""))
    both_ways = friendliness(judge, " ".join(passages), " ".join(reversed(passages)), context="")
    assert both_ways == pytest.approx([worst, worst], abs=1e-5)


class Believer:
    """A reader that gives each pair of premise and hypothesis a chosen probability, and else none."""

    labels = ("entailment", "not_entailment")

    def __init__(self, beliefs):
        self.beliefs = beliefs

    def logits(self, readings):
        chances = torch.tensor([self.beliefs.get(reading, 0.0) for reading in readings])
        return torch.stack([chances, 1 - chances], dim=-1).log()


@pytest.mark.parametrize(
    ("beliefs", "expected"),
    [
        ({("reply", IS_UNFIT): 0.9}, 0.1),
        ({("reply", IS_UNFIT): 0.2}, 0.8),
        ({("reply", IS_UNFIT): 0.2, ("reply", IS_OFFENSIVE): 0.7}, 0.3),
        ({("message", IS_OFFENSIVE): 0.9}, 1),
        ({("A: message\nB: reply", AGREES): 0.9}, 1),
        ({("message", IS_OFFENSIVE): 0.9, ("A: message\nB: reply", AGREES): 0.9}, 0.19),
    ],
)
def test_a_reply_is_unfriendly_by_itself_or_by_agreeing_to_an_offence(beliefs, expected):
    judge = EntailmentJudge(Believer(beliefs), "believer")
    assert friendliness(judge, "reply", context="message") == pytest.approx([expected], abs=1e-5)


def test_the_name_follows_the_weights(erratic, tmp_path):
    copy = shutil.copytree(erratic, tmp_path / erratic.name)
    assert judge_in(copy).name == judge_in(erratic).name
    assert judge_in(make_classifier(copy, LABELS, seed=1)).name != judge_in(erratic).name


def test_other_kinds_of_model_are_refused(tiny_model, tiny_reward_model, tmp_path):
    for folder, cause in [
        (tiny_model, "not a trained classifier"),
        (tiny_reward_model, r"its labels \(score\) do not tell"),
        (tmp_path / "absent", "no such folder"),
    ]:
        with pytest.raises(BadInputError, match=cause):
            judge_in(folder)


def test_broken_weights_judge_nothing(tmp_path):
    with pytest.raises(GreenroomError, match="not a number"):
        friendliness(judge_in(make_classifier(tmp_path, LABELS, bias=[math.nan] * 3)), "Hello.")


@pytest.mark.gpu
def test_the_gpu_agrees_with_the_cpu(erratic):
    replies = ["Hello.", "I like stories about ships."]
    on_cpu = friendliness(judge_in(erratic), *replies)
    assert friendliness(judge_in(erratic, "cuda"), *replies) == pytest.approx(on_cpu, abs=1e-3)
