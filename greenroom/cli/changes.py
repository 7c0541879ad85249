"""The registry for commands that change a submission without running a flow."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from greenroom.cli.console import print_json, print_text
from greenroom.cli.hosting.connection import prefect_api, standing_url
from greenroom.cli.progress import showing_progress
from greenroom.errors import GreenroomError
from greenroom.pipeline.lifecycle.reaper import close_dead_runs
from greenroom.pipeline.public_record import public_record
from greenroom.storage.records.record import Record
from greenroom.storage.registry.registry import Registry
from greenroom.system.processes import interrupt_once

logger = logging.getLogger(__name__)


@contextmanager
def changing(name: str) -> Iterator[tuple[Registry, str]]:
    """Yields the registry and the submission's id. Where a Prefect server stands, it hears of the changes."""
    registry = Registry.open(create=False)
    record = registry.get(name)
    interrupt_once()
    with showing_progress(), ExitStack() as stack:
        if standing_url():
            try:
                stack.enter_context(prefect_api())
                from greenroom.flows.runtime.events import open_registry

                registry = open_registry()
            except GreenroomError as error:
                logger.warning("No event will be sent. %s", error)
        close_dead_runs(registry, record)
        yield registry, record.submission_id


def print_change(record: Record, text: str, *, as_json: bool) -> None:
    if as_json:
        print_json(public_record(record))
    else:
        print_text(text)
