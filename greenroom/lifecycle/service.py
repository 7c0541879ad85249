"""Starting a submission's service from its stored artifact, and the one that is profiled."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.serving.spec import ServiceSpec
from greenroom.store.artifact import artifact_prefix
from greenroom.store.factory import open_store
from greenroom.store.upkeep import verify
from greenroom.targets.factory import open_target
from greenroom.targets.footprint import Footprint

logger = logging.getLogger(__name__)


def start_service(registry: Registry, record: Record) -> Record:
    assert record.artifact
    verify(open_store(record.settings), record.artifact)
    service = open_target(record.settings).deploy(record.submission_id, _spec(record), _footprint(record))
    logger.info("The service is ready at %s", service.url)
    return registry.set(record.submission_id, service_url=service.url, gpu_counts=service.gpu_counts)


@contextmanager
def service_to_profile(record: Record) -> Iterator[str]:
    """The URL of a service of the profiler's own, or with no GPU to spare that of the main one."""
    url = record.url_to_measure()
    if _has_room_for_profiler(record):
        target = open_target(record.settings)
        with target.profiler(record.submission_id, _spec(record), _footprint(record)) as service:
            yield service.url
        return
    yield url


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
    generation, profile = record.findings.generation, record.submission.profile
    return Footprint.of(json.loads(config or "{}"), record.artifact.bytes, generation, profile)
