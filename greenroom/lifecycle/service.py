"""Starting a submission's service from its stored artifact, and the one that is profiled."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from greenroom.errors import DeadlineError
from greenroom.lifecycle import runs
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.serving.spec import ServiceSpec
from greenroom.store.artifact import artifact_prefix
from greenroom.store.factory import open_store
from greenroom.store.upkeep import verify
from greenroom.targets.factory import open_target
from greenroom.targets.footprint import Footprint
from greenroom.waiting import polling

logger = logging.getLogger(__name__)


def start_service(registry: Registry, record: Record) -> Record:
    assert record.artifact
    verify(open_store(record.settings), record.artifact)
    service = open_target(record.settings).deploy(record.submission_id, _spec(record), _footprint(record))
    logger.info("The service is ready at %s", service.url)
    return registry.set(record.submission_id, service_url=service.url, gpu_counts=service.gpu_counts)


def await_profiling(registry: Registry, record: Record) -> None:
    """Before scoring, which would spoil the profile of a service that it shares."""

    def is_profiling() -> bool:
        run = registry.get(record.submission_id).runs.get("profile")
        return bool(run and not runs.is_dead(run))

    if not is_profiling() or _has_room_for_profiler(record) or _has_profiler(record):
        return
    logger.info("Scoring waits until the service has been profiled")
    with suppress(DeadlineError):
        for _ in polling(record.settings.evaluation.profile_deadline, "the profile", every=0.5):
            if not is_profiling():
                return


@contextmanager
def service_to_profile(record: Record) -> Iterator[str]:
    """The URL of a service of the profiler's own, or with no GPU to spare that of the main one."""
    url = record.url_to_measure()
    if _has_room_for_profiler(record):
        target = open_target(record.settings)
        with target.profiler(record.submission_id, _spec(record), _footprint(record)) as service:
            yield service.url
        return
    # A stage has an error until it has finished. A score run that waits for us has not begun its own.
    score = record.stage("score")
    if "score" in record.runs and score and score.error and record.settings.target.slots > 1:
        logger.warning(
            "The service is also being scored, and no GPU is spare: these latencies will be too high"
        )
    yield url


def _has_room_for_profiler(record: Record) -> bool:
    is_local = record.settings.target.type == "local"
    return not is_local and open_target(record.settings).has_room_for_profiler(_footprint(record))


def _has_profiler(record: Record) -> bool:
    presence = open_target(record.settings).survey().get(record.submission_id)
    return bool(presence and presence.has_profiler)


def _spec(record: Record) -> ServiceSpec:
    assert record.artifact and record.findings
    return ServiceSpec(
        model_name=record.submission_id,
        aliases=(record.service_name,),
        model_path=record.artifact.uri,
        generation=record.findings.generation,
        formatter=record.findings.formatter,
        reward_model=record.findings.reward_model,
        reward_revision=record.findings.reward_commit,
        device=record.settings.target.device,
        idle_seconds=record.settings.target.idle_seconds or None,
    )


def _footprint(record: Record) -> Footprint:
    assert record.artifact and record.findings
    config = open_store(record.settings).read(f"{artifact_prefix(record.artifact.key)}/config.json")
    generation, profile = record.findings.generation, record.submission.profile
    return Footprint.of(json.loads(config or "{}"), record.artifact.bytes, generation, profile)
