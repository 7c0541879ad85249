"""A proxy before the real API server, which revokes tokens, drops watches and has outages."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

_EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "reason": "Expired", "code": 410}}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def forward(self):
        proxy, headers = self.server, {name: self.headers[name] for name in ("Authorization", "Content-Type")}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if proxy.is_down:
            return self._answer(503, [b"the proxy is down"])
        if "watch=true" in self.path.lower() and proxy.watches_to_drop:
            proxy.watches_to_drop -= 1
            # In turn: one that has expired, and one whose connection is cut.
            return self._answer(200, [json.dumps(_EXPIRED).encode()]) if proxy.watches_to_drop % 2 else None
        if headers["Authorization"].removeprefix("Bearer ") in proxy.expired_tokens:
            headers["Authorization"] += "-expired"
        with (
            suppress(httpx.TransportError, OSError),
            proxy.http.stream(self.command, self.path, content=body, headers=headers) as answer,
        ):
            if self.command == "POST" and proxy.answers_to_lose:
                proxy.answers_to_lose -= 1
                return None
            return self._answer(answer.status_code, answer.iter_bytes())

    do_GET = do_POST = do_PATCH = do_DELETE = forward  # noqa: N815

    def _answer(self, status, chunks):
        self.server.statuses.append(status)
        self.send_response(status)
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(chunk)


@contextmanager
def faulty_proxy(plane):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.url, proxy.statuses = f"http://127.0.0.1:{proxy.server_port}", []
        proxy.is_down, proxy.watches_to_drop, proxy.answers_to_lose, proxy.expired_tokens = False, 0, 0, set()
        proxy.http = httpx.Client(base_url=plane.url, verify=plane.trust, trust_env=False, timeout=None)
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()
