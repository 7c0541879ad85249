"""An OpenAI-compatible server whose delays are known, whatever its load: the truth for a profiler.

python -m tests.support.paced_server FIRST_TOKEN_SECONDS INTER_TOKEN_SECONDS TOKENS
"""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

from aiohttp import web


@contextlib.contextmanager
def paced_server(first_token, inter_token, tokens):
    """In a process of its own. Yields its URL."""
    command = [sys.executable, "-m", __name__, str(first_token), str(inter_token), str(tokens)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]
    ) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def _event(**chunk):
    return f"data: {json.dumps({'id': 'paced', 'object': 'chat.completion.chunk', **chunk})}\n\n".encode()


def _serve(first_token, inter_token, tokens):
    word = _event(choices=[{"index": 0, "delta": {"content": "word "}}])
    usage = {"prompt_tokens": 1, "completion_tokens": tokens, "total_tokens": tokens + 1}
    ending = (
        _event(choices=[{"index": 0, "delta": {}, "finish_reason": "length"}], usage=usage)
        + b"data: [DONE]\n\n"
    )

    async def complete(request):
        clock = asyncio.get_running_loop().time
        # Every token has its own time, so lateness does not add up.
        due = clock() + first_token
        await request.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for number in range(tokens):
                await asyncio.sleep(due + number * inter_token - clock())
                await response.write(word)
            await response.write_eof(ending)
        return response

    async def models(_):
        return web.json_response({"data": [{"id": "paced"}]})

    app = web.Application()
    app.add_routes(
        [
            web.post("/v1/chat/completions", complete),
            web.get("/v1/models", models),
            web.get("/health", models),
        ]
    )
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    web.run_app(app, sock=listener, backlog=1024, access_log=None, print=lambda _: print(url, flush=True))


if __name__ == "__main__":
    _serve(float(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
