import os
import socket
import threading
from contextlib import ExitStack

import httpx
import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from greenroom.cli.hosting.server import OwnerOnlyProtocol, can_tell_users, user_of

pytestmark = pytest.mark.skipif(not hasattr(socket, "AF_NETLINK"), reason="Only Linux tells who connects.")

NOBODY = 65534


@pytest.fixture
def address():
    config = uvicorn.Config(PlainTextResponse("secret"), http=OwnerOnlyProtocol, lifespan="off")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield listener.getsockname()
        server.should_exit = True
        thread.join()


def test_the_owner_is_answered(address):
    assert can_tell_users()
    assert httpx.get("http://{}:{}".format(*address), trust_env=False).text == "secret"


def test_another_user_is_refused(address, monkeypatch):
    with socket.socket() as client:
        if os.geteuid() == 0:
            os.fchown(client.fileno(), NOBODY, NOBODY)
        else:
            monkeypatch.setattr(os, "geteuid", lambda: NOBODY)
        client.connect(address)
        client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        answer = client.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 403") and b"secret" not in answer


def test_a_client_that_has_left_is_nobodys():
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        with socket.create_connection(listener.getsockname()) as client:
            ends = client.getsockname(), listener.getsockname()
            assert user_of(*ends) == os.geteuid()
        assert user_of(*ends) is None
