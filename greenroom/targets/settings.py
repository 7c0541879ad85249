"""Which target to use, and how much it can hold."""

from typing import Literal

from pydantic import Field

from greenroom.schema import Typed


class TargetSettings(Typed):
    type: Literal["local"] = Field("local", description="The kind of target.")
    device: str = Field(
        "auto",
        pattern=r"^(auto|cpu|cuda(:\d+)?)$",
        description="auto, cpu, cuda or cuda:N, for jobs and services.",
    )
    slots: int = Field(
        1, ge=1, description="Heavy jobs (packaging and deploying, profiling, scoring) at once."
    )
    max_live_services: int = Field(4, ge=1, description="Beyond this many, the oldest service goes inactive.")
    shared_memory: str = Field("/dev/shm", description="Where jobs keep weights while there is room.")
    shared_memory_gb: float = Field(32, gt=0, description="The most of it that one job uses, in GB.")
    package_deadline: float = Field(3600, gt=0, description="Seconds for download, quantization and upload.")
    deploy_deadline: float = Field(900, gt=0, description="Seconds for a service to become ready.")
