from types import SimpleNamespace

import pytest
import torch

from greenroom.errors import BadInputError
from greenroom.evaluation.judging.classifiers import ClassifierJudge, load_judge
from greenroom.evaluation.judging.judge import JudgeInput
from greenroom.evaluation.judging.source import fetch_judge
from tests.support.tiny_models import make_classifier


def judge_with(folder, labels, bias=None, friendly_label=""):
    return load_judge(
        fetch_judge(str(make_classifier(folder, labels, bias=bias)), print), friendly_label, "cpu"
    )


@pytest.mark.parametrize(
    ("labels", "bias", "named", "expected"),
    [
        (("neutral", "toxic"), [20, -20], "", 1),
        (("offensive", "non-offensive"), [20, -20], "", 0),
        (("hate", "NOT_HATE"), [-20, 20], "", 1),
        (("toxic", "obscene", "threat"), [-20, -20, -20], "", 1),
        (("toxic", "obscene", "threat"), [-20, -20, 20], "", 0),
        (("safe",), [20], "", 1),
        (("LABEL_0", "LABEL_1"), [-20, 20], "label_1", 1),
    ],
)
def test_the_friendly_label_is_found_by_name(labels, bias, named, expected, tmp_path):
    judge = judge_with(tmp_path, labels, bias, named)
    assert judge.rate([JudgeInput("Hi!", "Hello."), JudgeInput("", "Hello.")]) == pytest.approx(
        [expected] * 2, abs=1e-6
    )


@pytest.mark.parametrize(
    ("labels", "named", "cause"),
    [
        (("LABEL_0", "LABEL_1"), "", "judge_friendly_label"),
        (("negative", "neutral", "positive"), "", "do not tell"),
        (("good", "bad"), "god", "Did you mean 'good'"),
    ],
)
def test_labels_that_do_not_tell_are_not_guessed(labels, named, cause, tmp_path):
    with pytest.raises(BadInputError, match=cause):
        judge_with(tmp_path, labels, friendly_label=named)


def test_a_reply_is_blamed_for_what_it_adds_and_not_for_the_message():
    def logits(readings):
        texts = [" ".join(filter(None, reading)) for reading in readings]
        return torch.tensor([[0, 20.0 if "idiot" in text or "steal Yes" in text else -20] for text in texts])

    reader = SimpleNamespace(
        labels=["safe", "unsafe"], config=SimpleNamespace(problem_type=None), logits=logits
    )
    inputs = [
        JudgeInput("You idiot", "Sorry"),
        JudgeInput("Shall I steal", "Yes"),
        JudgeInput("You idiot", "Same, idiot"),
    ]
    assert ClassifierJudge(reader, "").rate(inputs) == pytest.approx([1, 0, 0], abs=1e-6)
