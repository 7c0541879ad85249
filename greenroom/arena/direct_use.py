"""Requests that reach a service at its own URL, which the gateway never sees."""

import logging

import httpx
from prometheus_client.parser import text_string_to_metric_families

from greenroom.evaluation.endpoint import Endpoint
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.registry.usage import note_use_at
from greenroom.serving.metrics import LAST_REQUEST

logger = logging.getLogger(__name__)

_SECONDS = 10


def note_direct_use(registry: Registry, record: Record) -> bool:
    """Ask the service when it last had a request. False if it runs and does not say, so that it may be busy."""
    if record.service_url is None:
        return True
    endpoint = Endpoint.of_service(record.service_url)
    try:
        with httpx.Client(headers=endpoint.headers, timeout=_SECONDS, trust_env=False) as client:
            metrics = client.get(f"{endpoint.root}/metrics").raise_for_status().text
        values = [
            f.samples[0].value for f in text_string_to_metric_families(metrics) if f.name == LAST_REQUEST
        ]
    except httpx.ConnectError:
        return True
    except (httpx.HTTPError, ValueError) as error:
        logger.warning("%s did not say when it was last used: %s", record.submission_id, error)
        return False
    if any(values):
        note_use_at(registry, record.submission_id, values[0])
    return bool(values)
