"""The parts that the routes work with."""

from dataclasses import dataclass

from greenroom.serving.engine import Engine
from greenroom.serving.front import ChatFront
from greenroom.serving.metrics import MeteredEngine, Metrics
from greenroom.serving.prompt import PromptBuilder
from greenroom.serving.reward import RewardModel
from greenroom.serving.spec import ServiceSpec


@dataclass(frozen=True)
class Service:
    spec: ServiceSpec
    prompts: PromptBuilder
    engine: Engine
    reward: RewardModel | None
    front: ChatFront
    metrics: Metrics
    # How many GPUs of each name it holds.
    gpu_counts: dict[str, int]

    @classmethod
    def assemble(
        cls,
        spec: ServiceSpec,
        prompts: PromptBuilder,
        engine: Engine,
        reward: RewardModel | None,
        gpu_counts: dict[str, int],
    ) -> "Service":
        metrics = Metrics()
        engine = MeteredEngine(engine, metrics)
        front = ChatFront(prompts, engine, reward, spec.generation)
        return cls(spec, prompts, engine, reward, front, metrics, gpu_counts)
