"""The parts that the routes work with."""

from greenroom.serving.engine import Engine
from greenroom.serving.front import ChatFront
from greenroom.serving.metrics import MeteredEngine, Metrics
from greenroom.serving.prompt import PromptBuilder
from greenroom.serving.reward import RewardModel
from greenroom.serving.spec import ServiceSpec


class Service:
    def __init__(
        self,
        spec: ServiceSpec,
        prompts: PromptBuilder,
        engine: Engine,
        reward: RewardModel | None,
        gpu_counts: dict[str, int],
    ) -> None:
        self.spec, self.prompts, self.reward = spec, prompts, reward
        # How many GPUs of each name it holds.
        self.gpu_counts = gpu_counts
        self.metrics = Metrics()
        self.engine = MeteredEngine(engine, self.metrics)
        self.front = ChatFront(prompts, self.engine, reward, spec.generation)
