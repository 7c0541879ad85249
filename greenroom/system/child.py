"""A Python module in a child process, which exchanges messages with its parent.

Messages are JSON and never pickle, since the child works on a stranger's files. However the parent ends, even by
SIGKILL, its end of the connection closes, and the child's `receive` gives None.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any


class Channel:
    """One end of the connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, **message: object) -> None:
        # That the other end has gone shows at the next `receive`.
        with suppress(ConnectionError):
            self._connection.send_bytes(json.dumps(message, default=str).encode())

    def poll(self, seconds: float) -> bool:
        """Whether `receive` has something to give by then."""
        return self._connection.poll(seconds)

    def receive(self) -> Any:
        """The next message, or None once the other end has gone."""
        with suppress(EOFError, OSError):
            return json.loads(self._connection.recv_bytes())
        return None

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()


class Child(Channel):
    """The parent's end. All that the child prints goes to `output`, which by default is our stderr."""

    def __init__(
        self, module: str, *, environment: Mapping[str, str] | None = None, output: IO[bytes] | int = 2
    ) -> None:
        ours, theirs = Pipe()
        super().__init__(ours)
        with theirs:
            self.process = subprocess.Popen(
                # -P keeps files in the working directory from shadowing modules.
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=environment,
                # Ctrl-C is for the parent, which would otherwise take the child's death for the cause.
                start_new_session=True,
            )

    def close(self) -> None:
        """Kills the child if it still runs."""
        self.process.kill()
        super().close()
        self.process.wait()


def channel_to_parent() -> Channel:
    """The child's end."""
    return Channel(Connection(int(sys.argv[1])))
