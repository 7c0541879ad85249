"""A service's real routes and chat front, before an engine that says what a test tells it to."""

import asyncio
import socket
import threading
from types import SimpleNamespace

import uvicorn

from greenroom.serving.engine import Delta
from greenroom.serving.front import Service
from greenroom.serving.http.app import create_app
from greenroom.serving.prompt import Prompt
from greenroom.serving.spec import ServiceSpec
from greenroom.storage.records.record import Findings
from greenroom.submission.generation import Generation
from tests.support.records import deployed

HANG = object()

_PROMPTS = SimpleNamespace(
    build=lambda conversation, begun: Prompt(conversation.last_user_message, (1,)),
    from_text=lambda text: Prompt(text, (1,)),
    encode=lambda text: (1,),
    chat_format=None,
    thought_tags=(),
)


class ScriptedService:
    """It is registered as deployed. `script` has a reply's pieces: texts, errors to raise, or HANG.

    Its reward model prefers the longest candidate.
    """

    def __init__(self, registry, repo, *script, best_of=2, **fields):
        self.script, self.asked, self.running = script, 0, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        generation = Generation(best_of=best_of)
        findings = Findings(
            commit="c" * 40,
            architecture="LlamaForCausalLM",
            parameters=10**6,
            source_bytes=2 * 10**6,
            generation=generation,
            formatter=None,
            reward_model="org/reward",
        )
        self.id = deployed(registry, repo, findings=findings, service_url=self.url, **fields).submission_id
        spec = ServiceSpec(model_name=self.id, model_path="", generation=generation)
        app = create_app(Service(spec, _PROMPTS, self, self if best_of > 1 else None, {}), None)
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],), daemon=True)
        self._thread.start()

    async def generate(self, prompt, sampling):
        self.asked, self.sampling = self.asked + 1, sampling
        self.running += 1
        try:
            for index in range(sampling.n):
                for piece in self.script:
                    if piece is HANG:
                        await asyncio.Event().wait()
                    if isinstance(piece, Exception):
                        raise piece
                    yield Delta(index, piece, 1)
                yield Delta(index, "", 0, "stop")
        finally:
            self.running -= 1

    async def score(self, context, candidates):
        return [float(len(candidate)) for candidate in candidates]

    def stop(self):
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()
