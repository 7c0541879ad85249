"""The target's operations, each on a connection of its own."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import PurePosixPath
from uuid import UUID

from greenroom.errors import BadInputError, GreenroomError
from greenroom.formats.schema import refusal
from greenroom.formats.urls import is_on_this_machine
from greenroom.packaging.recipe import JobSpec, Recipe
from greenroom.serving.fetch_reward import store_reward
from greenroom.serving.spec import ServiceSpec
from greenroom.settings.target import TargetSettings
from greenroom.storage.artifacts.store import Store
from greenroom.submission.names import is_folder
from greenroom.targets.base import OwnerResources, ReadyService
from greenroom.targets.kubernetes import gpus, jobs, manifests, objects, services
from greenroom.targets.kubernetes.api import INFERENCE_SERVICE, POD, Api, Object, connect, holds, is_leaving
from greenroom.targets.kubernetes.manifests import Identity, job_manifests, selector, service_manifests
from greenroom.targets.vllm import Footprint


class KubernetesTarget:
    def __init__(self, settings: TargetSettings, open_store: Callable[[], Store]) -> None:
        self._settings = settings
        self._open_store = open_store

    def dry_run(self, job: JobSpec, spec: ServiceSpec, footprint: Footprint) -> None:
        _check_reach(self._settings, job, spec)
        url, launch = prefect_api_url(self._settings), "dry-run"
        package, service = (Identity(self._settings, job.owner, role) for role in ("package", "service"))
        with connect(self._settings) as api:
            objects.dry_run(api, job_manifests(package, job, url, launch))
            _, count = gpus.allot(api, footprint)
            objects.dry_run(api, service_manifests(service, spec, footprint, count, launch))

    def attachable_job(self, owner: str, recipe: Recipe) -> UUID | None:
        with connect(self._settings) as api:
            job = jobs.find_attachable(api, Identity(self._settings, owner, "package"))
        annotations = job["metadata"]["annotations"] if job else {}
        return (
            UUID(annotations[manifests.FLOW_RUN])
            if annotations.get(manifests.WORK) == recipe.work_key
            else None
        )

    def run_job(self, spec: JobSpec) -> None:
        if not (url := prefect_api_url(self._settings)):
            raise BadInputError(
                "A Job must know where Prefect is. Set PREFECT_API_URL or target.prefect_api_url."
            )
        with connect(self._settings) as api:
            jobs.run_job(api, Identity(self._settings, spec.owner, "package"), spec, url)

    def deploy(self, owner: str, spec: ServiceSpec, footprint: Footprint) -> ReadyService:
        with connect(self._settings) as api:
            objects.remove(api, Identity(self._settings, owner))
            return self._start(api, Identity(self._settings, owner, "service"), spec, footprint)

    def has_room_for_profiler(self, footprint: Footprint) -> bool:
        if self._settings.profiler != "auto":
            return self._settings.profiler == "own"
        return self.has_spare_gpus(footprint)

    def has_spare_gpus(self, footprint: Footprint) -> bool:
        with connect(self._settings) as api:
            return gpus.has_spare(api, gpus.allot(api, footprint)[1] + self._settings.reward_gpu)

    @contextmanager
    def profiler(self, owner: str, spec: ServiceSpec, footprint: Footprint) -> Iterator[ReadyService]:
        identity = Identity(self._settings, owner, "profiler")
        with connect(self._settings) as api:
            try:
                yield self._start(api, identity, spec, footprint)
            finally:
                objects.tidy(api, identity)

    def remove_profiler(self, owner: str) -> None:
        with connect(self._settings) as api:
            objects.remove(api, Identity(self._settings, owner, "profiler"))

    def remove(self, owner: str) -> None:
        with connect(self._settings) as api:
            objects.remove(api, Identity(self._settings, owner))

    def list_resources(self) -> dict[str, OwnerResources]:
        by_owner: dict[str, dict[tuple[str, str], Object]] = defaultdict(dict)
        with connect(self._settings) as api:
            for name, kind in objects.KINDS.items():
                for found in api.list(kind, selector(manifests.our_labels(self._settings))):
                    metadata = found["metadata"]
                    if (owner := metadata.get("annotations", {}).get(manifests.OWNER)) and not is_leaving(
                        found
                    ):
                        by_owner[owner][name, metadata["labels"].get(manifests.ROLE)] = found
        return {owner: _owner_resources(found) for owner, found in by_owner.items()}

    def is_answering(self, owner: str, url: str) -> bool:
        """By the kubelet's probes, since the caller may be outside the cluster."""
        labels = Identity(self._settings, owner, "service").selector
        with connect(self._settings) as api:
            return all(
                any(not is_leaving(found) and holds(found, "Ready") for found in api.list(kind, labels))
                for kind in (INFERENCE_SERVICE, POD)
            )

    def service_log(self, owner: str) -> str:
        with connect(self._settings) as api:
            live = services.log_of(api, Identity(self._settings, owner, "service").selector)
        try:
            kept = (self._open_store().read(_log_key(owner)) or b"").decode()
        except GreenroomError as error:
            kept = f"==> The store may have the log of a start that failed, but cannot be read: {error}\n"
        return kept + live

    def _start(self, api: Api, identity: Identity, spec: ServiceSpec, footprint: Footprint) -> ReadyService:
        def keep_log(log: str) -> None:
            """In the store, as the pod of this run is soon gone too."""
            heading = f"==> {identity.name} failed to start at {datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}\n"
            self._open_store().write(_log_key(identity.owner), (heading + log).encode())

        if spec.generation.uses_reward_model and _is_out_of_reach(self._settings, spec.reward_model):
            place = store_reward(self._open_store(), spec.model_path, spec.reward_model, spec.reward_revision)
            spec = spec.model_copy(update={"reward_model": f"{manifests.MODEL_FOLDER}/{place}"})
        return services.start(api, identity, spec, footprint, keep_log)


def prefect_api_url(settings: TargetSettings) -> str:
    """Empty where no flow is running, as in `greenroom check`."""
    url = os.environ.get("PREFECT_API_URL", "")
    if not settings.prefect_api_url and is_on_this_machine(url):
        raise BadInputError(
            f"A Job cannot reach Prefect at {url}. Set target.prefect_api_url to this server's address as pods "
            "see it, or PREFECT_API_URL to a server in the cluster."
        )
    return settings.prefect_api_url or url


def missing_key(settings: TargetSettings) -> str | None:
    if os.environ.get("GREENROOM_API_KEY", "").strip():
        return None
    return (
        f"its services need a key. Add GREENROOM_API_KEY to the Secret {settings.tokens_secret}, and restart the "
        "gateway. Make one with: openssl rand -hex 24"
    )


def _log_key(owner: str) -> str:
    return f"logs/{owner}.log"


def _check_reach(settings: TargetSettings, job: JobSpec, spec: ServiceSpec) -> None:
    problems = []
    if not spec.model_path.startswith("s3://"):
        problems.append("its pods cannot read a store that is a folder. Set store.type to s3.")
    for location in (each.source.location for each in job.recipe.source_files):
        if _is_out_of_reach(settings, location):
            problems.append(
                f"its pods cannot read the folder {location}. Push it to the Hub, or set target.volume_claims."
            )
    # Without Prefect no flow is running, and a mere check needs no key.
    if os.environ.get("PREFECT_API_URL") and (missing := missing_key(settings)):
        problems.append(missing)
    if problems:
        raise refusal("The Kubernetes target", problems)


def _is_out_of_reach(settings: TargetSettings, location: str) -> bool:
    return is_folder(location) and not any(
        map(PurePosixPath(location).is_relative_to, settings.volume_claims)
    )


def _owner_resources(found: dict[tuple[str, str], Object]) -> OwnerResources:
    job, job_spec = found.get(("Job", "package")), found.get(("ConfigMap", "package"))
    return OwnerResources(
        has_service=("InferenceService", "service") in found,
        has_awaited_job=bool(job_spec and jobs.is_awaited(job_spec)),
        has_attachable_job=bool(job and jobs.is_attachable(job)),
        has_profiler=any(role == "profiler" for _, role in found),
    )
