"""Reading a request's body, within a limit."""

from typing import Any
from urllib.parse import parse_qsl

from fastapi import Request

from greenroom.errors import BadInputError
from greenroom.serving.http.bodies import MAX_BODY_BYTES, json_in, read_bytes

_MOST_FIELDS = 100


async def read_json(request: Request, limit: int = MAX_BODY_BYTES) -> Any:
    return json_in(await read_bytes(request, limit))


async def read_object(request: Request) -> dict[str, Any]:
    if not isinstance(body := await read_json(request), dict):
        raise BadInputError(f"The body should be a JSON object, not {body!r:.60}.")
    return body


async def read_form(request: Request) -> dict[str, str]:
    text = (await read_bytes(request)).decode(errors="replace")
    try:
        fields = parse_qsl(text, keep_blank_values=True, max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise BadInputError(f"The form has over {_MOST_FIELDS} fields.") from None
    return {name: value.replace("\r\n", "\n") for name, value in fields}
