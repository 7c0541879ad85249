"""Processes: naming one so that a later one with its id is not taken for it, and starting and stopping this one."""

import functools
import gc
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from greenroom.formats.schema import FrozenModel

_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)


class Process(FrozenModel):
    host: str
    pid: int
    started: float
    boot: str = ""

    @classmethod
    def of(cls, pid: int | None = None) -> "Process":
        found = psutil.Process(pid)
        return cls(host=socket.gethostname(), pid=found.pid, started=_start_time(found), boot=_boot_id())

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def is_alive(self) -> bool:
        """For a process of this machine."""
        try:
            found = psutil.Process(self.pid)
            is_the_same = self.boot == _boot_id() and abs(_start_time(found) - self.started) < 0.02
            return is_the_same and found.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def is_stopped(self) -> bool:
        """By SIGSTOP, so it is alive and does nothing."""
        with suppress(psutil.Error):
            return self.is_alive() and psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def wait(self, seconds: float) -> bool:
        """Whether the process has ended by then."""
        end = time.monotonic() + seconds
        while self.is_alive() and time.monotonic() < end:
            time.sleep(0.05)
        return not self.is_alive()

    def stop_group(self, grace: float) -> None:
        """End the process group that this one leads: by SIGTERM, and after `grace` seconds by SIGKILL."""
        for request in (signal.SIGTERM, signal.SIGKILL):
            if self.is_alive():
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, request)
                    os.killpg(self.pid, signal.SIGCONT)  # Or one that is stopped would not hear it.
                self.wait(grace)
        # If it is our child, it stays in the process table until we ask how it ended.
        with suppress(psutil.Error, ChildProcessError):
            if psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE:
                os.waitpid(self.pid, os.WNOHANG)

    def kill_survivors(self, folder: Path) -> None:
        """Those of its group that have outlived it. They work in `folder`, unlike a later group of the same id."""
        if self.boot != _boot_id() or psutil.pid_exists(self.pid):
            return
        for other in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getpgid(other.pid) == self.pid and folder.samefile(other.cwd()):
                    other.kill()


def speed_up_imports() -> None:
    """Imports make very many objects and little garbage. Looking for it is a fifth of their time."""
    gc.set_threshold(200_000)


def interrupt_once() -> None:
    """The first signal raises KeyboardInterrupt. Later ones would cut the clean-up short, and are ignored."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        for each in _SIGNALS:
            signal.signal(each, lambda *_: None)
        raise KeyboardInterrupt

    for number in _SIGNALS:
        # Under nohup, a closed terminal must not stop us.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


def _start_time(process: psutil.Process) -> float:
    # Linux counts from boot, and its idea of when that was moves whenever the clock is set.
    return process.create_time() - (psutil.boot_time() if sys.platform == "linux" else 0)


@functools.cache
def _boot_id() -> str:
    """A machine that boots the same way twice can give the same id to a process at the same moment."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
