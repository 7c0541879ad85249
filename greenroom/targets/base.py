"""The seam between Greenroom and a place that runs jobs and services.

Everything on a target has an owner, which is a submission's id, and is found and removed by it.
"""

from dataclasses import dataclass
from typing import Protocol

from greenroom.packaging.spec import JobSpec
from greenroom.serving.spec import ServiceSpec


@dataclass(frozen=True)
class Service:
    url: str
    gpu_counts: dict[str, int]


@dataclass(frozen=True)
class Presence:
    """What an owner has on a target."""

    has_service: bool
    # Whether a run is still waiting for the owner's job.
    has_awaited_job: bool


class Target(Protocol):
    def run_job(self, spec: JobSpec) -> None:
        """Run a job to its end, passing on its log and its error. Nothing of it stays, however it ends."""

    def deploy(self, owner: str, spec: ServiceSpec) -> Service:
        """Replace the owner's service, and return once it is ready. It outlives the caller.

        `spec.model_path` is the artifact's URI: the target brings it to where the service can read it.
        """

    def remove(self, owner: str) -> None:
        """Remove the owner's job, service and scratch space. Finding nothing is fine."""

    def survey(self) -> dict[str, Presence]:
        """Every owner that has left anything, running or not."""

    def service_log(self, owner: str) -> str: ...
