"""Reading what a request asks for."""

import codecs
from typing import Annotated, Any

from fastapi import HTTPException, Request
from pydantic import Field
from pydantic_core import from_json

from greenroom.errors import BadInputError
from greenroom.schema import M, parse
from greenroom.serving.spec import ServiceSpec

MAX_BODY_BYTES = 2**20
MAX_PROMPTS = 64

CacheSalt = Annotated[str, Field(min_length=1, max_length=128)]


async def read_bytes(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"The body is over the limit of {limit:,} bytes. Send less.")
    return bytes(body)


def json_in(body: bytes) -> Any:
    """Whatever its content type says."""
    try:
        # Unlike the standard parser, this one refuses deep nesting and halves of surrogate pairs.
        return from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise BadInputError(f"The body is not valid JSON in UTF-8: {error}.") from None


async def read_body(request: Request, shape: type[M]) -> M:
    return parse(shape, json_in(await request.body()), "The request")


def check_model(spec: ServiceSpec, name: str | None) -> None:
    if name and name not in (spec.model_name, *spec.aliases):
        raise HTTPException(404, f"There is no model {name!r:.200} here. Ask for {spec.model_name!r}.")
