import pytest
from pydantic import ValidationError

from greenroom.serving.http.openai_bodies import CompletionBody

WRONG = [[]] * 2000


@pytest.mark.parametrize(
    ("key", "value"),
    [("stop", WRONG), ("stop_token_ids", WRONG), ("logit_bias", dict(enumerate(WRONG))), ("prompt", [WRONG])],
)
def test_a_body_full_of_mistakes_does_not_cost_an_error_for_each(key, value):
    with pytest.raises(ValidationError) as refused:
        CompletionBody.model_validate({"prompt": "Hi", key: value})
    assert refused.value.error_count() <= 2


@pytest.mark.parametrize(
    ("key", "limit", "value_of"),
    [
        ("prompt", 64, lambda count: ["Hi"] * count),
        ("n", 128, int),
        ("stop", 64, lambda count: ["a"] * count),
        ("stop", 1024, lambda count: ["a" * count]),
        ("stop_token_ids", 64, lambda count: [1] * count),
        ("logit_bias", 1024, lambda count: dict.fromkeys(range(count), 1)),
    ],
)
def test_each_stated_limit_can_be_reached_and_not_passed(key, limit, value_of):
    CompletionBody.model_validate({"prompt": "Hi", key: value_of(limit)})
    with pytest.raises(ValidationError, match=str(limit)):
        CompletionBody.model_validate({"prompt": "Hi", key: value_of(limit + 1)})
