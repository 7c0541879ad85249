"""Sends conversations to a service from concurrent clients, and hands back each exchange as it ends.

The requests run on an event loop in a thread of their own. So what the caller does between exchanges
is never timed as latency, and a signal's exception lands in the caller, where asyncio cannot swallow it.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence

from greenroom import progress
from greenroom.conversations.conversation import Conversation
from greenroom.errors import GreenroomError
from greenroom.evaluation.client import ChatClient, Exchange
from greenroom.waiting import Deadline

_STRIKES = 3
_SECONDS_BETWEEN_STOP_CHECKS = 0.05


@contextlib.contextmanager
def closed_loop(
    url: str,
    conversations: Sequence[Conversation],
    *,
    clients: int,
    timeout: float,
    deadline: Deadline,
    label: str,
) -> Iterator[Iterator[Exchange]]:
    """Each client sends its next request when its last is answered. Leaving the block drops the rest."""
    client = ChatClient(url, timeout)
    outcomes: queue.SimpleQueue[Exchange | BaseException] = queue.SimpleQueue()
    stop = threading.Event()

    def send() -> None:
        try:
            asyncio.run(_send(client, iter(conversations), clients, outcomes.put, stop))
        except BaseException as error:
            outcomes.put(error)

    sender = threading.Thread(target=send, name="greenroom-traffic", daemon=True)
    try:
        sender.start()
        yield _while_alive(_receive(outcomes, len(conversations), deadline, label), url, clients)
    finally:
        stop.set()
        if sender.is_alive():
            sender.join()


async def _send(
    client: ChatClient,
    conversations: Iterator[Conversation],
    clients: int,
    deliver: Callable[[Exchange], None],
    stop: threading.Event,
) -> None:
    async def one_client() -> None:
        for conversation in conversations:
            deliver(await client.ask(conversation))

    async with contextlib.aclosing(client), asyncio.TaskGroup() as group:
        tasks = [group.create_task(one_client()) for _ in range(clients)]
        while not all(task.done() for task in tasks):
            await asyncio.wait(tasks, timeout=_SECONDS_BETWEEN_STOP_CHECKS)
            if stop.is_set():
                for task in tasks:
                    task.cancel()


def _receive(
    outcomes: queue.SimpleQueue[Exchange | BaseException], total: int, deadline: Deadline, label: str
) -> Iterator[Exchange]:
    done = 0
    progress.report(label, done, total)
    while done < total:
        try:
            outcome = outcomes.get(timeout=deadline.next_wait(f"the service's reply {done + 1} of {total}"))
        except queue.Empty:
            continue
        if isinstance(outcome, BaseException):
            raise outcome
        done += 1
        progress.report(label, done, total)
        yield outcome


def _while_alive(exchanges: Iterator[Exchange], url: str, clients: int) -> Iterator[Exchange]:
    """A service is dead once three connections in a row fail, or three rounds of requests time out."""
    refused = silent = 0
    for exchange in exchanges:
        refused = refused + 1 if exchange.failure == "unreachable" else 0
        silent = silent + 1 if exchange.failure == "timeout" else 0
        if refused >= _STRIKES or silent >= _STRIKES * clients:
            raise GreenroomError(
                f"The service at {url} has stopped answering: {exchange.error}. Its log may say why."
            )
        yield exchange
