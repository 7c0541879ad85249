"""Untimed calls to an OpenAI-compatible server: which model it has, a judge's questions, held-out replies."""

import logging
from dataclasses import replace
from typing import Any

import httpx

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.evaluation.answers import excerpt
from greenroom.evaluation.endpoint import Endpoint
from greenroom.schema import suggestion

logger = logging.getLogger(__name__)

_SECONDS_FOR_THE_LIST = 30


class RefusedError(GreenroomError):
    """The server is there, and will not take this request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def connect(endpoint: Endpoint, timeout: float) -> httpx.Client:
    return httpx.Client(headers=endpoint.headers, timeout=timeout, trust_env=not endpoint.is_on_this_machine)


def call(client: httpx.Client, endpoint: Endpoint, route: str, body: object = None) -> Any:
    url = f"{endpoint.root}/{route}"
    try:
        response = client.get(url) if body is None else client.post(url, json=body)
    except httpx.HTTPError as error:
        cause = endpoint.without_key(str(error)) or type(error).__name__
        raise TransientError(f"{url} does not answer ({cause}). Check the URL and the server.") from None
    answer = f"{url} answered {response.status_code}: {excerpt(endpoint.without_key(response.text))}"
    if response.status_code == httpx.codes.TOO_MANY_REQUESTS or response.is_server_error:
        wait = response.headers.get("retry-after", "")
        raise TransientError(answer, float(wait) if wait.isdecimal() else None)
    if not response.is_success:
        raise RefusedError(answer, response.status_code)
    try:
        return response.json()
    except (ValueError, RecursionError):
        raise RefusedError(f"{answer}, which is not JSON", response.status_code) from None


def with_model(endpoint: Endpoint, *, how_to_name: str, how_to_unlock: str) -> Endpoint:
    """The same endpoint with a model that the server has: the one named, or else its first."""
    try:
        with connect(endpoint, _SECONDS_FOR_THE_LIST) as client:
            listed = [str(card["id"]) for card in call(client, endpoint, "v1/models")["data"]]
    except RefusedError as error:
        if error.status in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise BadInputError(f"{error}. Give its key with {how_to_unlock}.") from None
        listed = []
    except (LookupError, TypeError):
        listed = []
    if not endpoint.model and not listed:
        raise BadInputError(
            f"{endpoint.root}/v1/models lists no model. Check the URL, or name the model with {how_to_name}."
        )
    if endpoint.model and listed and endpoint.model not in listed:
        hint = suggestion(endpoint.model, listed[:50])
        logger.warning("%s does not list the model %r. %s", endpoint.root, endpoint.model, hint)
    return replace(endpoint, model=endpoint.model or listed[0])
