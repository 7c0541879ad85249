"""Any server that speaks OpenAI's completions, as an engine."""

import asyncio
import logging
from collections.abc import Mapping, Sequence

from pydantic import ValidationError

from greenroom.errors import GreenroomError, TransientError
from greenroom.schema import M, Value
from greenroom.serving.engine import TOP_LOGPROBS, Deltas, Prediction, Sampling, check_tokens
from greenroom.serving.remote.candidates import Candidates, Chunk
from greenroom.serving.remote.request import awaited_special_tokens, completion_body
from greenroom.serving.remote.server import RemoteServer, message_in

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CALLS = 0.25


class _Card(Value):
    id: str


class _Models(Value):
    data: tuple[_Card, ...]


class _Logprob(Value):
    logprob: float
    rank: int


class _Reading(Value):
    # vLLM's own field. For each token but the first: itself and the likeliest, by their ids.
    prompt_logprobs: tuple[dict[int, _Logprob] | None, ...] | None = None


class _Readings(Value):
    choices: tuple[_Reading]


class RemoteEngine:
    def __init__(self, url: str, model: str, special_tokens: Mapping[str, int], vocabulary_size: int) -> None:
        """`url` may end in /v1. `special_tokens` has the id of each, by its text."""
        self._root = url.rstrip("/").removesuffix("/v1")
        self._server = RemoteServer("engine", self._root, "GREENROOM_ENGINE_KEY")
        self._model = model
        self._special_tokens = special_tokens
        self._vocabulary_size = vocabulary_size

    async def wait_until_ready(self) -> None:
        """For as long as it takes: whoever started the engine has the deadline."""
        logger.info("Waiting for the engine at %s", self._root)
        while True:
            try:
                listing = await self._server.read("GET", f"{self._root}/v1/models")
                break
            except TransientError:
                await asyncio.sleep(_SECONDS_BETWEEN_CALLS)
        names = [card.id for card in self._parsed(_Models, listing).data]
        if names and self._model not in names:
            self._model = names[0]
        logger.info("The engine serves %s.", self._model)

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Deltas:
        body = completion_body(self._model, prompt, sampling, self._special_tokens, self._vocabulary_size)
        awaited = awaited_special_tokens(sampling, self._special_tokens)
        candidates = Candidates(sampling, self._special_tokens.keys() - awaited if awaited else ())
        async with self._server.stream("POST", f"{self._root}/v1/completions", body) as response:
            unread = b""
            # Lines are split as bytes: a text's own line separators, such as U+2028, are not the stream's.
            async for received in response.aiter_bytes():
                *lines, unread = (unread + received).split(b"\n")
                for chunk in filter(None, map(self._chunk_in, lines)):
                    for delta in candidates.take(chunk):
                        yield delta
                if candidates.need_no_more:
                    break
        if candidates.last is None:
            raise GreenroomError(
                f"{self._server.name} left {candidates.unfinished} of {sampling.n} candidates unfinished. "
                "If it does not support `n`, set best_of to 1."
            )
        yield candidates.last

    async def predict(self, prompt: Sequence[int], reply: Sequence[int]) -> list[Prediction]:
        tokens = [*prompt, *reply]
        check_tokens(tokens, Sampling(), self._vocabulary_size)
        body = {
            "model": self._model,
            "prompt": tokens,
            "max_tokens": 1,
            "temperature": 0,
            "prompt_logprobs": TOP_LOGPROBS,
        }
        answer = self._parsed(
            _Readings, await self._server.read("POST", f"{self._root}/v1/completions", body)
        )
        places = (answer.choices[0].prompt_logprobs or ())[len(prompt) :]
        predictions = [
            Prediction(
                place[token].rank,
                tuple(sorted((each.logprob for each in place.values()), reverse=True)[:TOP_LOGPROBS]),
            )
            for token, place in zip(reply, places, strict=False)
            if place and token in place and len(place) >= TOP_LOGPROBS
        ]
        if len(predictions) != len(reply):
            raise GreenroomError(f"{self._server.name} does not give prompt_logprobs, as vLLM does.")
        return predictions

    def _chunk_in(self, line: bytes) -> Chunk | None:
        field, _, data = line.partition(b":")
        if field != b"data" or data.strip() == b"[DONE]":
            return None
        chunk = self._parsed(Chunk, data)
        if chunk.error:
            raise GreenroomError(f"{self._server.name} failed: {message_in(chunk.error):.300}")
        return chunk

    def _parsed(self, shape: type[M], data: bytes) -> M:
        try:
            return shape.model_validate_json(data)
        except ValidationError:
            raise GreenroomError(
                f"{self._server.name} does not speak OpenAI's protocol: it sent {data[:100]!r}. Check its URL."
            ) from None
