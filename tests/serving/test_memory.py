import asyncio
import os
import re
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from greenroom.errors import BadInputError, GreenroomError
from greenroom.serving.engine import Sampling, collect
from greenroom.serving.memory import IdleUnloader, UnloadingEngine
from tests.serving.running import generate, load_engine, wait_for
from tests.support.requirements import missing

MANY_LENGTHS_THEN_THE_LAST_AND_THE_FIRST = """
import torch
from greenroom.serving.memory import keep_few_kernels
keep_few_kernels()
weight = torch.ones(16, 16).to_mkldnn()
for rows in [*range(1, 201), 200, 1]:
    torch._C._nn.mkldnn_linear(torch.ones(rows, 16).to_mkldnn(), weight)
"""

REQUEST = ([5, 6, 7], Sampling(temperature=0, max_tokens=4))


def test_onednn_keeps_a_recent_kernel_and_forgets_an_old_one(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        missing("needs a build of torch with oneDNN")
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    log = subprocess.check_output(
        [sys.executable, "-c", MANY_LENGTHS_THEN_THE_LAST_AND_THE_FIRST],
        env={**os.environ, "ONEDNN_VERBOSE": "profile_create"},
        text=True,
    )
    assert re.findall(r"create:cache_(\w+),cpu,inner_product", log)[-2:] == ["hit", "miss"]


class Loader:
    def __init__(self, folder):
        self.folder, self.models, self.fault = folder, [], None

    def __call__(self):
        if self.fault:
            raise self.fault
        engine, runner = load_engine(self.folder)
        self.models.append(weakref.ref(runner.real._model))
        return engine

    def has_let_go(self):
        return not any(model() for model in self.models)


def test_an_idle_engine_frees_its_model_and_loads_it_once_for_all_who_come(artifact):
    load = Loader(artifact)
    engine = UnloadingEngine("the model", load, idle_seconds=0.2, compute=ThreadPoolExecutor(1))
    before = generate(engine, REQUEST)
    wait_for(load.has_let_go)
    loads = len(load.models)

    load.fault = BadInputError("The folder is gone.")
    with pytest.raises(GreenroomError, match="Cannot load the model again: The folder is gone") as raised:
        generate(engine, REQUEST)
    assert not isinstance(raised.value, BadInputError)

    load.fault = None
    assert generate(engine, *[REQUEST] * 3) == before * 3
    assert len(load.models) == loads + 1


def test_it_stays_loaded_under_a_slow_request(artifact):
    load = Loader(artifact)
    engine = UnloadingEngine("the model", load, idle_seconds=0.05, compute=ThreadPoolExecutor(1))

    async def scene():
        async with engine.loaded():
            loads = len(load.models)
            time.sleep(0.3)
            await collect(engine.generate(*REQUEST))
            return len(load.models) - loads

    assert asyncio.run(scene()) == 0


def test_two_models_never_load_at_once():
    events, compute = [], ThreadPoolExecutor(1)

    def load():
        events.append("begins")
        time.sleep(0.05)
        events.append("ends")
        return object()

    async def use(model):
        async with model.loaded():
            pass

    async def together():
        await asyncio.gather(*map(use, models))

    models = [IdleUnloader("a model", load, 0.05, compute) for _ in range(2)]
    wait_for(lambda: not any(model._loaded for model in models))
    asyncio.run(together())
    assert events == ["begins", "ends"] * 4
