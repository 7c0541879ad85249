"""The process that runs worker.py: a run's own, or one that is lent to one run after another and stays loaded.

Its lender passes the messages on, so only the lender ever starts or ends it. A run that finds it taken starts its own.
"""

import contextvars
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from multiprocessing.connection import Client, Connection, Pipe, wait
from typing import Any

from greenroom.system.child import Channel, Child

# For the runs that this process starts: where its lender listens.
LENDER_VARIABLE = "GREENROOM_JUDGES_SOCKET"

_SECONDS_TO_ANSWER = 2

_lender = contextvars.ContextVar[str | None]("_lender", default=None)


class Worker(Child):
    """Apart from loading, it computes only while it is asked."""

    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__("greenroom.evaluation.judging.worker", output=self._output)

    def receive(self) -> Any:
        return super().receive() or {"death": self._how_it_died()}

    def close(self) -> None:
        super().close()
        self._output.close()

    def _how_it_died(self) -> str:
        status = self.process.wait()
        if status == -signal.SIGKILL:
            return (
                "was killed (SIGKILL), most likely for lack of memory. Free some, or choose a smaller judge."
            )
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 1000))
        last_lines = self._output.read().decode(errors="replace").strip()
        how = f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return f"{how}. Its last lines:\n{last_lines}" if last_lines else f"{how}."


def borrow_worker() -> Channel | None:
    """It is ours until the channel is closed."""
    if address := _address_of_lender():
        with suppress(OSError):
            channel = Channel(Client(address))
            if channel.poll(_SECONDS_TO_ANSWER) and channel.receive():
                return channel
            channel.close()
    return None


def sharing_worker() -> AbstractContextManager[object]:
    """The code in this block has one to borrow: the one that is lent to it already, or else a new one."""
    return nullcontext() if _address_of_lender() else lending_worker()


def _address_of_lender() -> str | None:
    return _lender.get() or os.environ.get(LENDER_VARIABLE)


@contextmanager
def lending_worker(idle_seconds: float | None = None) -> Iterator[str]:
    """To the code in this block, and to processes that are given the address. It starts when it is first borrowed."""
    # Only this user may enter the folder. The home's path could be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="greenroom-") as folder, ExitStack() as stack:
        address, listener = f"{folder}/judges", stack.enter_context(socket.socket(socket.AF_UNIX))
        with suppress(OSError):  # So could this one, and then each run has its own.
            listener.bind(address)
            listener.listen()
            stop, stopper = Pipe()
            thread = threading.Thread(target=_Lender(listener, stop).run, args=(idle_seconds,), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.enter_context(stopper)
            stack.callback(_lender.reset, _lender.set(address))
        yield address


class _Lender:
    def __init__(self, listener: socket.socket, stop: Connection) -> None:
        self._listener, self._stop = listener, stop
        self._worker: Worker | None = None
        self._borrower: Channel | None = None
        self._owes_an_answer = False

    def run(self, idle_seconds: float | None) -> None:
        with self._stop:
            try:
                while self._step(idle_seconds if self._worker and not self._borrower else None):
                    pass
            finally:
                self._end_worker()

    def _step(self, idle_seconds: float | None) -> bool:
        ends: list[Any] = [self._stop, self._borrower, self._worker, self._listener]
        ready: list[Any] = wait(filter(None, ends), idle_seconds)
        if self._stop in ready:
            return False
        if self._borrower and self._borrower in ready:
            self._pass_request(self._borrower.receive())
        elif self._worker and self._worker in ready:
            self._pass_answer(self._worker.receive())
        elif ready:
            self._lend(Channel(Connection(self._listener.accept()[0].detach())))
        else:
            self._end_worker()
        return True

    def _lend(self, channel: Channel) -> None:
        if self._borrower:
            channel.close()
        else:
            self._worker, self._borrower = self._worker or Worker(), channel
            channel.send(is_lent=True)

    def _pass_request(self, request: Any) -> None:
        assert self._worker
        if request:
            self._owes_an_answer |= "inputs" in request
            self._worker.send(**request)
        elif self._owes_an_answer:  # It may hang, and its answer is for nobody else.
            self._end_worker()
        else:
            self._take_back()

    def _pass_answer(self, message: Any) -> None:
        self._owes_an_answer &= "note" in message
        if self._borrower:
            self._borrower.send(**message)
        if "death" in message:
            self._end_worker()

    def _take_back(self) -> None:
        if self._borrower:
            self._borrower.close()
        self._borrower, self._owes_an_answer = None, False

    def _end_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None
        self._take_back()
