from contextlib import ExitStack

import pytest

from tests.support.gateway import gateway_client
from tests.support.scripted_service import ScriptedService


@pytest.fixture
def gateway(registry):
    with gateway_client(registry) as client:
        yield client


@pytest.fixture
def service(registry):
    with ExitStack() as stack:

        def start(name, *script, **options):
            started = ScriptedService(registry, f"org/{name}", *script, **options)
            stack.callback(started.stop)
            return started

        yield start
