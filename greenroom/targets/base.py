"""The seam between Greenroom and a place that runs jobs and services.

Everything on a target has an owner, which is a submission's id, and is found and removed by it.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol
from uuid import UUID

from greenroom.errors import GreenroomError, TransientError
from greenroom.packaging.recipe import JobSpec, Recipe
from greenroom.serving.spec import OUTAGE_EXIT_STATUS, ServiceSpec
from greenroom.targets.vllm import Footprint, root_cause

_LAST_LINES = 10


class NoRoomError(GreenroomError):
    """The hardware that seemed spare is taken."""


@dataclass(frozen=True)
class ReadyService:
    url: str
    gpu_counts: dict[str, int]


@dataclass(frozen=True)
class OwnerResources:
    """What an owner has on a target."""

    has_service: bool
    # Whether a run is still waiting for the owner's job.
    has_awaited_job: bool
    # Whether the job goes on without that run, so that another can attach to it.
    has_attachable_job: bool = False
    has_profiler: bool = False


class Target(Protocol):
    def dry_run(self, job: JobSpec, spec: ServiceSpec, footprint: Footprint) -> None:
        """Refuse now whatever would be refused after packaging. Nothing is created."""

    def attachable_job(self, owner: str, recipe: Recipe) -> UUID | None:
        """The flow run of a job for this recipe that a lost run left behind."""

    def run_job(self, spec: JobSpec) -> None:
        """Run a job to its end, passing on its log and its error. Nothing of it stays, however it ends.

        A job that is already carrying out `spec.flow_run_id` is awaited, and not started again.
        """

    def deploy(self, owner: str, spec: ServiceSpec, footprint: Footprint) -> ReadyService:
        """Replace the owner's service, and return once it is ready. It outlives the caller.

        `spec.model_path` is the artifact's URI: the target brings it to where the service can read it.
        """

    def has_spare_gpus(self, footprint: Footprint) -> bool:
        """Whether another such service could have GPUs of its own now."""

    def has_room_for_profiler(self, footprint: Footprint) -> bool:
        """Whether one more such service could run now, on hardware of its own."""

    def profiler(
        self, owner: str, spec: ServiceSpec, footprint: Footprint
    ) -> AbstractContextManager[ReadyService]:
        """A second service with one replica, which is removed afterwards whatever happens. Or NoRoomError."""

    def remove_profiler(self, owner: str) -> None: ...

    def remove(self, owner: str) -> None:
        """Remove the owner's job, services and scratch space. Finding nothing is fine."""

    def list_resources(self) -> dict[str, OwnerResources]:
        """Every owner that has left anything, running or not."""

    def is_answering(self, owner: str, url: str) -> bool:
        """Whether the owner's service, which was ready at `url`, passes its health check now."""

    def service_log(self, owner: str) -> str:
        """What its service has written, even one that failed to start and was removed."""


def ended(how: str, status: int | None, lines: Sequence[str]) -> GreenroomError:
    heading, quoted = "Its last lines", lines[-_LAST_LINES:]
    if cause := root_cause(lines):
        heading, quoted = f"Its process {cause[0]} raised", cause[1]
    quote = "".join(f"\n  {line}" for line in quoted)
    kind = TransientError if status == OUTAGE_EXIT_STATUS else GreenroomError
    return kind(how + (f" {heading}:{quote}" if quote else ""))


def point_to_log(error: GreenroomError, owner: str) -> GreenroomError:
    error.args = (f"{error}\nThe service's whole log: greenroom logs {owner} --service",)
    return error
