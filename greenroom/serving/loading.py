"""From a spec to a service whose models are loaded and have answered once."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers

from greenroom.checkpoints.headers import weight_bytes
from greenroom.checkpoints.templates import open_tokenizer
from greenroom.errors import GreenroomError, describe
from greenroom.serving.engine import Engine
from greenroom.serving.front import Service
from greenroom.serving.memory import UnloadingEngine, UnloadingReward
from greenroom.serving.prompt import PromptBuilder
from greenroom.serving.remote import RemoteEngine, RemoteReward
from greenroom.serving.reward import RewardModel
from greenroom.serving.spec import ServiceSpec, find_folder, read_context
from greenroom.submission.names import is_reward_url
from greenroom.system.devices import choose_device

logger = logging.getLogger(__name__)

_Tokenizer = transformers.PreTrainedTokenizerBase


def load_service(spec: ServiceSpec) -> Service:
    transformers.logging.disable_progress_bar()
    device = choose_device(spec.device)
    # Both models load and compute on one thread. A second would start its own team of OpenMP workers,
    # and with more workers than cores, even idle ones, each pass takes a third longer.
    compute = ThreadPoolExecutor(1, thread_name_prefix="compute")
    try:
        folder = find_folder(spec.model_path, with_weights=not spec.engine_url)
        tokenizer = open_tokenizer(folder)
        prompts = PromptBuilder(tokenizer, spec.formatter, spec.generation.max_input_tokens)
        reward = compute.submit(_load_reward, spec, device, compute).result()
        if spec.engine_url:
            engine = _await_engine(spec.engine_url, spec.model_name, tokenizer)
        else:
            load: Callable[[], Engine] = partial(_load_engine, spec, folder, tokenizer, device, compute)
            if idle := spec.idle_seconds:
                load = partial(UnloadingEngine, "the model", load, idle, compute)
            engine = compute.submit(load).result()
        holds_gpu = device.type == "cuda" and not spec.engine_url
        gpu_counts = {torch.cuda.get_device_name(device): 1} if holds_gpu else {}
        service = Service(spec, prompts, engine, reward, gpu_counts)
        asyncio.run(_try_out(service, engine))
    except GreenroomError:
        raise
    except Exception as error:
        raise GreenroomError(f"Cannot load the model in {spec.model_path}: {describe(error)}") from error
    return service


def _load_reward(spec: ServiceSpec, device: torch.device, compute: Executor) -> RewardModel | None:
    if not spec.generation.uses_reward_model:
        return None
    if is_reward_url(spec.reward_model):
        return RemoteReward(spec.reward_model)
    from greenroom.serving.reward_models import load_reward_model  # Model code takes seconds to import.

    load = partial(load_reward_model, spec.reward_model, device, compute, spec.reward_revision)
    # Beside another engine, which stays loaded, there is little to give back.
    if spec.idle_seconds and not spec.engine_url:
        return UnloadingReward("the reward model", load, spec.idle_seconds, compute)
    return load()


def _await_engine(url: str, model: str, tokenizer: _Tokenizer) -> Engine:
    special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    engine = RemoteEngine(url, model, special, len(tokenizer))
    asyncio.run(engine.wait_until_ready())
    return engine


def _load_engine(
    spec: ServiceSpec, folder: Path, tokenizer: _Tokenizer, device: torch.device, compute: Executor
) -> Engine:
    # Model code takes seconds to import, which a front before another engine is spared.
    from greenroom.serving.embedded.engine import EmbeddedEngine, Limits
    from greenroom.serving.embedded.model import load_model, read_vocabulary
    from greenroom.serving.embedded.runner import choose_runner

    model = load_model(folder, device, exact=spec.exact)
    logger.info("Loaded %s on %s, in %s.", folder, device, str(model.dtype).removeprefix("torch."))
    limits = Limits(read_context(folder))
    limits = replace(
        limits,
        cache_tokens=max(limits.cache_tokens, spec.generation.tokens_of_one_chat),
        prefix_bytes=max(limits.prefix_bytes, weight_bytes(folder) // 4),
    )
    return EmbeddedEngine(choose_runner(model), read_vocabulary(folder, model, tokenizer), limits, compute)


async def _try_out(service: Service, engine: Engine) -> None:
    """A model that loads but cannot answer should fail now. The bare engine leaves the metrics at zero."""
    await service.front.replies.learn_opening(engine)
    if service.reward:
        await service.reward.score("Hello.", ["Hello to you.", "Hi."])
