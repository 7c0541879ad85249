"""A proxy before the real S3 server, which notes each request and spoils those that a test picks."""

import http.client
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def s3_error(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()


@dataclass
class _Fault:
    pattern: str
    effect: object
    times: float


class FaultyS3(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = urlsplit(upstream).netloc, f"http://127.0.0.1:{self.server_port}"
        self._lock = threading.Lock()
        self.heal()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def spoil(self, pattern, effect, times=float("inf")):
        """For requests whose "METHOD /path?query" matches.

        `effect` is a reply as (status, headers, body), "drop", "damage request" or "damage reply".
        """
        self._faults.append(_Fault(pattern, effect, times))

    def heal(self):
        self._faults, self.requests, self.bytes_moved = [], [], 0

    def seen(self, pattern):
        return [request for request in self.requests if re.search(pattern, request[0])]

    def effect_on(self, line):
        with self._lock:
            for fault in self._faults:
                if fault.times > 0 and re.search(fault.pattern, line):
                    fault.times -= 1
                    return fault.effect
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _relay(self):
        line, body = (
            f"{self.command} {unquote(self.path)}",
            self.rfile.read(int(self.headers["Content-Length"] or 0)),
        )
        self.server.requests.append((line, self.headers, body if len(body) < 1000 else None))
        effect = self.server.effect_on(line)
        if effect == "drop":
            self.close_connection = True
            return
        sent = _damaged(body) if effect == "damage request" else body
        status, headers, reply = effect if isinstance(effect, tuple) else self._forward(sent)
        self.server.bytes_moved += len(body) + len(reply)
        self.send_response_only(status)
        length = {} if self.command == "HEAD" else {"content-length": len(reply)}
        for name, value in (headers | length).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(_damaged(reply) if effect == "damage reply" else reply)

    def _forward(self, body):
        connection = http.client.HTTPConnection(self.server.upstream)
        try:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            kept = {name.lower(): value for name, value in reply.getheaders() if name != "Transfer-Encoding"}
            return reply.status, kept, reply.read()
        finally:
            connection.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay  # noqa: N815

    def log_message(self, *_):
        pass


def _damaged(data):
    return bytes([data[0] ^ 1]) + data[1:]
