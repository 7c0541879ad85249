"""A long text as a file to save."""

from collections.abc import Iterator
from itertools import islice

from fastapi.responses import StreamingResponse

# Each chunk costs a trip to a thread.
_LINES_IN_CHUNK = 500


def download(name: str, media_type: str, lines: Iterator[str]) -> StreamingResponse:
    chunks = iter(lambda: "".join(islice(lines, _LINES_IN_CHUNK)).encode(errors="replace"), b"")
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(chunks, headers=headers, media_type=media_type)
