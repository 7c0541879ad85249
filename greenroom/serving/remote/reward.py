"""A reward model behind a URL that speaks vLLM's `/classify`."""

import math
from collections.abc import Sequence

from pydantic import Field, FiniteFloat, ValidationError

from greenroom.errors import BadInputError, GreenroomError
from greenroom.formats.schema import FrozenModel
from greenroom.serving.remote.server import RemoteServer
from greenroom.serving.reward import LAST_TOKENS, ending


class _Classified(FrozenModel):
    index: int
    # Logits, despite the name, since we ask for no activation.
    probs: tuple[FiniteFloat, ...] = Field(min_length=1)


class _Answer(FrozenModel):
    data: tuple[_Classified, ...]


class RemoteReward:
    """Scores by its one output, or by the log-probability of its last label if it has several."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._server = RemoteServer("reward model", url, "GREENROOM_REWARD_KEY")

    async def score(self, context: str, candidates: Sequence[str]) -> list[float]:
        body = {
            "input": [ending(context + candidate) for candidate in candidates],
            "truncate_prompt_tokens": LAST_TOKENS,
            # By default it is the end, which is the candidate, that gets cut off.
            "truncation_side": "left",
            "use_activation": False,
        }
        try:
            data = await self._server.read("POST", self._url, body)
        except BadInputError as error:  # Whoever is chatting did nothing wrong.
            raise GreenroomError(str(error)) from error
        try:
            logits = {item.index: item.probs for item in _Answer.model_validate_json(data).data}
            return [_goodness(logits[index]) for index in range(len(candidates))]
        except (ValidationError, KeyError):
            raise GreenroomError(
                f"{self._server.name} did not give a score for each text, as vLLM's /classify does: "
                f"it sent {data[:100]!r}."
            ) from None


def _goodness(logits: Sequence[float]) -> float:
    if len(logits) == 1:
        return logits[0]
    top = max(logits)
    return logits[-1] - top - math.log(sum(math.exp(logit - top) for logit in logits))
