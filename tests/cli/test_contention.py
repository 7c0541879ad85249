import pytest
from fastapi import FastAPI, Response
from fastapi.testclient import TestClient

from greenroom.cli.hosting.server import RetryWhenBusy


@pytest.mark.parametrize(("busy_for", "status", "calls"), [(0, 200, 1), (3, 200, 4), (99, 503, 12)])
def test_a_busy_request_is_tried_again_with_its_body_but_not_for_ever(busy_for, status, calls):
    app, bodies = FastAPI(exception_handlers={Exception: lambda *_: Response(status_code=503)}), []

    @app.post("/")
    def write(body: dict):
        bodies.append(body)
        if len(bodies) <= busy_for:
            raise RuntimeError("database is locked")

    answer = TestClient(RetryWhenBusy(app), raise_server_exceptions=False).post("/", json={"a": 1})
    assert (answer.status_code, bodies) == (status, [{"a": 1}] * calls)
