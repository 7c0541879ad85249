"""A chat model behind an OpenAI-compatible URL, asked questions that have one-word answers."""

import math
import random
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from greenroom.errors import GreenroomError, TransientError
from greenroom.evaluation.endpoint import Endpoint, key_in
from greenroom.evaluation.openai_server import RefusedError, call, connect, with_model
from greenroom.waiting import Deadline

_AT_ONCE = 8
# Room for a model that reasons before it answers.
_MAX_TOKENS = 256
_BACKOFF_SECONDS = (1.0, 4.0)
_LONGEST_RETRY_AFTER = 60
_THINKING = re.compile(r"<think>.*?(?:</think>|$)", re.DOTALL)


class Word(NamedTuple):
    """An answer's first word in lower case, and how sure the model was of it (1 if it does not say)."""

    text: str
    certainty: float


class ChatModel:
    def __init__(self, endpoint: Endpoint, timeout: float, deadline: Deadline) -> None:
        self.name = f"{endpoint.model} at {endpoint.root}"
        self._endpoint = endpoint
        self._deadline = deadline
        self._client = connect(endpoint, timeout)
        self._pool = ThreadPoolExecutor(_AT_ONCE, "greenroom-judge")
        self._closing = threading.Event()
        self._gives_logprobs = True

    def ask(self, questions: Sequence[str]) -> list[Word]:
        answers = [self._pool.submit(self._ask_patiently, question) for question in questions]
        words = []
        for answer in answers:
            while not wait([answer], self._deadline.next_wait(f"the judge {self.name} to answer")).done:
                pass
            try:
                words.append(answer.result())
            except GreenroomError as error:
                raise GreenroomError(f"The judge {self._endpoint.model} failed: {error}") from None
        return words

    def close(self, *, is_idle: bool) -> None:
        self._closing.set()
        self._pool.shutdown(wait=is_idle, cancel_futures=True)
        self._client.close()

    def _ask_patiently(self, question: str) -> Word:
        for backoff in _BACKOFF_SECONDS:
            try:
                return self._ask(question)
            except TransientError as error:
                pause = backoff * random.uniform(0.5, 1.5) if error.retry_after is None else error.retry_after
                if self._closing.wait(min(pause, _LONGEST_RETRY_AFTER)):
                    raise
        return self._ask(question)

    def _ask(self, question: str) -> Word:
        body = {
            "model": self._endpoint.model,
            "messages": [{"role": "user", "content": question}],
            "temperature": 0,
            "max_tokens": _MAX_TOKENS,
        }
        if self._gives_logprobs:
            with suppress(RefusedError):
                return _word_in(self._complete(body | {"logprobs": True}))
        word = _word_in(self._complete(body))
        self._gives_logprobs = False
        return word

    def _complete(self, body: dict[str, Any]) -> Any:
        return call(self._client, self._endpoint, "chat/completions", body)


def judge_endpoint(setting: str, url: str, model: str | None) -> Endpoint:
    """`setting` is the policy's key that holds the URL."""
    variable = f"GREENROOM_{setting.upper()}_API_KEY"
    endpoint = Endpoint(url, model, key_in(variable))
    return with_model(endpoint, how_to_name=f"evaluation.{setting}_model", how_to_unlock=variable)


@contextmanager
def open_chat_model(
    setting: str, url: str, model: str | None, timeout: float, deadline: Deadline
) -> Iterator[ChatModel]:
    endpoint = judge_endpoint(setting, url, model)
    chat_model, is_idle = ChatModel(endpoint, timeout, deadline), False
    try:
        yield chat_model
        is_idle = True
    finally:
        chat_model.close(is_idle=is_idle)


def _word_in(completion: Any) -> Word:
    try:
        choice = completion["choices"][0]
        words = re.findall(r"[a-z]+", _THINKING.sub("", choice["message"].get("content") or "").lower())
    except (LookupError, TypeError, AttributeError):
        raise GreenroomError(f"its answer is not a chat completion: {completion!r:.200}") from None
    text = words[0] if words else ""
    with suppress(LookupError, TypeError, AttributeError, StopIteration):
        token = next(each for each in choice["logprobs"]["content"] if each["token"].strip())
        if text.startswith(token["token"].strip().lower()):
            return Word(text, math.exp(min(0, token["logprob"])))
    return Word(text, 1)
