from uuid import uuid4

import pytest

from greenroom.models.hub.repo import pin
from greenroom.packaging.recipe import JobSpec
from greenroom.settings import Settings


@pytest.fixture(scope="session")
def recipe(tiny_model):
    from greenroom.pipeline.preflight.model import inspect_model

    return inspect_model(pin(str(tiny_model)), "s0").recipe


@pytest.fixture
def job(recipe):
    return JobSpec(owner="m_v1", recipe=recipe, settings=Settings(), refresh=False, flow_run_id=uuid4())
