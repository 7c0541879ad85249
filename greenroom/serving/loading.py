"""From a spec to a service whose models are loaded and have answered once."""

import asyncio
import logging
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace

import torch
import transformers

from greenroom.conversations.conversation import Conversation
from greenroom.devices import choose_device
from greenroom.errors import GreenroomError, describe
from greenroom.serving.classifier import Classifier
from greenroom.serving.embedded.engine import EmbeddedEngine, Limits
from greenroom.serving.embedded.model import load_model, read_vocabulary
from greenroom.serving.embedded.packed import choose_runner
from greenroom.serving.engine import Engine, Sampling, collect
from greenroom.serving.folder import find_folder, read_context
from greenroom.serving.prompt import PromptBuilder
from greenroom.serving.reward import RewardModel
from greenroom.serving.service import Service
from greenroom.serving.spec import ServiceSpec

logger = logging.getLogger(__name__)


def load_service(spec: ServiceSpec) -> Service:
    transformers.logging.disable_progress_bar()
    device = choose_device(spec.device)
    # Both models compute on one thread: two would each start a team of workers on the same cores.
    compute = ThreadPoolExecutor(1, thread_name_prefix="compute")
    try:
        prompts, engine, reward = _load_parts(spec, device, compute)
        asyncio.run(_try_out(prompts, engine, reward))
    except GreenroomError:
        raise
    except Exception as error:
        raise GreenroomError(f"Cannot load the model in {spec.model_path}: {describe(error)}") from error
    gpu_counts = {torch.cuda.get_device_name(device): 1} if device.type == "cuda" else {}
    return Service.assemble(spec, prompts, engine, reward, gpu_counts)


def _load_parts(
    spec: ServiceSpec, device: torch.device, compute: Executor
) -> tuple[PromptBuilder, Engine, RewardModel | None]:
    folder, generation = find_folder(spec.model_path), spec.generation
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    prompts = PromptBuilder(tokenizer, spec.formatter, generation.max_input_tokens)
    choosing = generation.best_of > 1 and generation.temperature > 0
    reward = Classifier(spec.reward_model, device, compute) if choosing else None
    model = load_model(folder, device)
    logger.info("Loaded %s on %s, in %s.", folder, device, str(model.dtype).removeprefix("torch."))
    limits = Limits(read_context(folder))
    one_chat = generation.max_input_tokens + generation.best_of * generation.max_output_tokens
    limits = replace(limits, cache_tokens=max(limits.cache_tokens, one_chat))
    engine = EmbeddedEngine(choose_runner(model), read_vocabulary(folder, model, tokenizer), limits, compute)
    return prompts, engine, reward


async def _try_out(prompts: PromptBuilder, engine: Engine, reward: RewardModel | None) -> None:
    """A model that loads but cannot answer should fail now, and not at the first request."""
    await collect(
        engine.generate(prompts.build(Conversation()).token_ids[-1:] or [0], Sampling(max_tokens=2))
    )
    if reward:
        await reward.score("Hello.", ["Hello to you.", "Hi."])
