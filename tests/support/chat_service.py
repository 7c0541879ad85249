"""A stand-in for a service's `/chat` route that answers as a test tells it to, for injecting faults."""

import contextlib
import json
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Raw:
    """An answer that is sent as it is."""

    status: int
    body: str = ""


HANG = object()
DROP = object()
DIE = object()


class StandInChatService(ThreadingHTTPServer):
    """Gives `answers` in turn, again and again, each after `delay` seconds. Text is a reply.

    With `hold_until`, nothing is answered before that many requests are in flight at once.
    """

    request_queue_size = 512
    daemon_threads = False

    def __init__(self, *answers, delay=0.0, hold_until=1):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers = answers or ("What a lovely day for a walk.",)
        self.delay = delay
        self.hold_until = hold_until
        self.requests = []
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()
        self.closing = threading.Event()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self._thread.join()
        self.server_close()

    def answer(self, request):
        with self.lock:
            answer = self.answers[len(self.requests) % len(self.answers)]
            self.requests.append(request)
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        while self.most_in_flight < self.hold_until and not self.closing.wait(0.1):
            pass
        self.closing.wait(None if answer is HANG else self.delay)
        with self.lock:
            self.in_flight -= 1
        if answer is DIE:
            self.shutdown()
            self.socket.close()
        return Raw(200, json.dumps({"model_output": answer})) if isinstance(answer, str) else answer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = self.server.answer(request) if self.path == "/chat" else Raw(404)
        if isinstance(answer, Raw):
            with contextlib.suppress(ConnectionError):
                self.send_response(answer.status)
                self.end_headers()
                self.wfile.write(answer.body.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def refusing_url():
    """A port of our own on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
