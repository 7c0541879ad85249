"""Starting a submission's service from its stored artifact."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.errors import GreenroomError
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.serving.spec import ServiceSpec
from greenroom.store.factory import open_store
from greenroom.store.upkeep import verify
from greenroom.targets.factory import open_target

logger = logging.getLogger(__name__)


def start_service(registry: Registry, record: Record) -> Record:
    assert record.artifact and record.findings
    verify(open_store(record.settings), record.artifact)
    spec = ServiceSpec(
        model_name=record.submission_id,
        aliases=(record.service_name,),
        model_path=record.artifact.uri,
        generation=record.findings.generation,
        formatter=record.findings.formatter,
        reward_model=record.findings.reward_model,
        device=record.settings.target.device,
    )
    service = open_target(record.settings).deploy(record.submission_id, spec)
    logger.info("The service is ready at %s", service.url)
    return registry.set(record.submission_id, service_url=service.url, gpu_counts=service.gpu_counts)


def profile_precedes_score(record: Record) -> bool:
    """Whether the two would load the same hardware, so that scoring must wait for profiling to end."""
    return True


@contextmanager
def service_to_profile(record: Record) -> Iterator[str]:
    """The URL to profile."""
    if record.service_url is None:
        raise GreenroomError(f"{record.submission_id} is {record.status}, so it has no service to measure.")
    yield record.service_url
