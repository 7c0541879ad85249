"""Keeping the machine's other users off a loopback port. Prefect's API would give them the Hub token."""

import asyncio
import os
import socket
import struct
from contextlib import suppress

from uvicorn.protocols.http.auto import AutoHTTPProtocol

# From Linux's sock_diag(7). Asking for one socket takes 0.2 ms, and reading /proc/net/tcp takes 14.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _IS_REQUEST, _ESTABLISHED, _ANY = 4, 20, 1, 1, 0xFFFFFFFF
_HEADER = struct.Struct("=IHH8x")
_ANSWER = struct.Struct("=4xH10xxB62xI")  # The message's type, and the socket's state and user.

_REFUSAL = (
    b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\n"
    b"This Prefect server answers only the user who started it. To share it, give it a password with "
    b"PREFECT_SERVER_API_AUTH_STRING.\n"
)

Address = tuple[str, int]


class OwnerOnlyProtocol(AutoHTTPProtocol):  # type: ignore[valid-type,misc]
    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._is_refused = not self.client or user_of(self.client, self.server) not in (0, os.geteuid())

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            self.transport.write(_REFUSAL)
            self.transport.close()
        else:
            super().data_received(data)


def can_tell_users() -> bool:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        return user_of(client.getsockname(), listener.getsockname()) == os.geteuid()


def user_of(client: Address, server: Address) -> int | None:
    """None once the client has closed its end, which then belongs to nobody, and anywhere but on Linux."""
    hosts = (socket.inet_aton(client[0]), socket.inet_aton(server[0]))
    request = (
        struct.pack("=BB2xI", socket.AF_INET, socket.IPPROTO_TCP, _ANY)
        + struct.pack("!HH16s16s", client[1], server[1], *hosts)
        + struct.pack("=III", 0, _ANY, _ANY)
    )
    with (
        suppress(AttributeError, OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _IS_REQUEST) + request)
        kind, state, user = _ANSWER.unpack_from(kernel.recv(4096))
        return user if (kind, state) == (_BY_FAMILY, _ESTABLISHED) else None
    return None
