"""Which target to use, and how much it can hold."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from greenroom.settings.cluster import ClusterSettings

DEFAULT_IDLE_SECONDS = 1800.0


class TargetSettings(ClusterSettings):
    type: Literal["local", "kubernetes"] = Field("local", description="The kind of target.")
    device: str = Field(
        "auto",
        description="auto, cpu, cuda or cuda:N, for jobs and local services.",
    )
    slots: int = Field(
        1, ge=1, description="Heavy jobs (packaging and deploying, profiling, scoring) at once."
    )
    max_live_services: int = Field(4, ge=1, description="Beyond this many, the oldest service goes inactive.")
    shared_memory: str = Field("/dev/shm", description="Where jobs keep weights while there is room.")
    shared_memory_gb: float = Field(32, gt=0, description="The most of it that one job uses, in GB.")
    package_deadline: float = Field(3600, gt=0, description="Seconds for download, quantization and upload.")
    deploy_deadline: float = Field(900, gt=0, description="Seconds for a service to become ready.")
    idle_seconds: float = Field(
        DEFAULT_IDLE_SECONDS,
        ge=0,
        description="Local: the embedded engine unloads after this long idle. 0: never.",
    )
    engine: Literal["auto", "embedded", "vllm"] = Field(
        "auto", description="Local: what generates text. auto is vLLM where it and a GPU are found."
    )
    vllm_program: str = Field("vllm", description="Local: vLLM's command, by its name or its path.")
    vllm_args: tuple[str, ...] = Field((), description="More arguments for `vllm serve`, after ours.")
    min_gpus: int = Field(1, ge=1, le=64, description="The fewest GPUs that vLLM splits a model over.")
    max_gpus: int = Field(8, ge=1, le=64, description="The most GPUs that vLLM splits a model over.")

    @field_validator("device")
    @classmethod
    def _known_device(cls, typed: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device := typed.strip().lower()):
            raise ValueError(f"should be auto, cpu, cuda or cuda:N, not {typed!r:.40}.")
        return device

    @model_validator(mode="after")
    def _some_number_of_gpus_is_allowed(self) -> Self:
        if self.min_gpus > self.max_gpus:
            raise ValueError("min_gpus is above max_gpus. Lower the one, or raise the other.")
        return self
