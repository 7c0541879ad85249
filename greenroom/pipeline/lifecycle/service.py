"""Starting a submission's service from its stored artifact, and the one that is profiled."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from greenroom.serving.spec import ServiceSpec
from greenroom.storage.artifacts.artifact import artifact_prefix
from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.artifacts.upkeep import verify
from greenroom.storage.records.record import Record
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import Registry
from greenroom.targets.base import NoRoomError, ReadyService, Target
from greenroom.targets.factory import open_target
from greenroom.targets.vllm import Footprint

logger = logging.getLogger(__name__)


def start_service(registry: Registry, record: Record) -> Record:
    service = deploy(registry, record)
    logger.info("The service is ready at %s", service.url)
    return registry.set(record.submission_id, service_url=service.url, gpu_counts=service.gpu_counts)


def deploy(registry: Registry, record: Record) -> ReadyService:
    """The record need not be stored."""
    assert record.artifact
    verify(open_store(record.settings), record.artifact)
    return _target(registry, record).deploy(record.submission_id, _spec(record), _footprint(record))


@contextmanager
def service_to_profile(record: Record) -> Iterator[str]:
    """The URL of a service of the profiler's own, or with no GPU to spare that of the main one."""
    url = record.url_to_measure()
    with ExitStack() as stack:
        if _has_room_for_profiler(record):
            target = _target(Registry.open(), record)
            own = target.profiler(record.submission_id, _spec(record), _footprint(record))
            try:
                url = stack.enter_context(own).url
            except NoRoomError as error:
                logger.info("%s The main service is profiled.", error)
        yield url


def _target(registry: Registry, record: Record) -> Target:
    """With today's image of Greenroom, since that of the record may not know the arguments that we now give."""
    settings, today = record.settings, last_seen(registry).settings.target
    if settings.target.type == today.type == "kubernetes":
        target = settings.target.model_copy(update={"image": today.image})
        settings = settings.model_copy(update={"target": target})
    return open_target(settings)


def has_spare_gpus(record: Record) -> bool:
    return open_target(record.settings).has_spare_gpus(_footprint(record))


def _has_room_for_profiler(record: Record) -> bool:
    is_local = record.settings.target.type == "local"
    return not is_local and open_target(record.settings).has_room_for_profiler(_footprint(record))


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
    findings, profile = record.findings, record.submission.profile
    return Footprint.of(
        json.loads(config or "{}"), record.artifact.bytes, findings.generation, profile, findings.architecture
    )
