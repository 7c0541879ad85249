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
