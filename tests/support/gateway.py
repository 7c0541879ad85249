"""The gateway on a real port, in this process or in one of its own."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx

from greenroom.arena.battles import Battle, add_battles
from greenroom.serving.server import address_of, bind
from greenroom.settings import Settings
from greenroom.storage.registry.platform import LastSeen, note_blocks
from greenroom.web.access import Tokens
from greenroom.web.gateway import serving_gateway

HELLO = {"chat_history": [{"sender": "User", "message": "Hello"}]}


@contextmanager
def gateway_client(registry, tokens=None):
    with (
        bind("127.0.0.1", 0) as listener,
        serving_gateway(listener, registry, tokens or Tokens()),
        httpx.Client(base_url=address_of(listener), timeout=60, trust_env=False, verify=False) as client,
    ):
        yield client


@contextmanager
def gateway_process(port=0, **environment):
    """Yields the process and its URL."""
    command = [sys.executable, "-m", "greenroom", "gateway", "--port", str(port)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def set_arena(registry, **settings):
    note_blocks(registry, LastSeen(settings=Settings(arena=settings)))
    return Settings(arena=settings).arena


def fight(registry, first, second, first_wins, second_wins):
    add_battles(registry, [Battle(first, second)] * first_wins + [Battle(second, first)] * second_wins)
