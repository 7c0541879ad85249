"""Creating and removing an owner's objects, and waiting for the cluster to act on them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from greenroom.errors import DeadlineError, GreenroomError
from greenroom.system.waiting import Deadline
from greenroom.targets.kubernetes.api import (
    CONFIG_MAP,
    INFERENCE_SERVICE,
    JOB,
    AbsentError,
    Api,
    ClusterOutageError,
    ConflictError,
    Kind,
    Object,
    is_leaving,
)
from greenroom.targets.kubernetes.manifests import LAUNCH, Identity

logger = logging.getLogger(__name__)

T = TypeVar("T")

KINDS = {kind.name: kind for kind in (JOB, INFERENCE_SERVICE, CONFIG_MAP)}
_SECONDS_TO_LEAVE = 90
# A proxy can drop a watch without a word.
_SECONDS_BETWEEN_CHECKS = 10.0
_SECONDS_TO_SETTLE = 0.1


@dataclass(frozen=True)
class Waiting:
    # What is in the way, if that is worth telling.
    reason: str = ""


def wait_until(
    check: Callable[[], T | Waiting],
    deadline: Deadline,
    awaited: str,
    changed: threading.Event | None = None,
    every: float | None = None,
) -> T:
    """Checks whenever a watch sets `changed`, and else every so many seconds. It outlasts the API's outages."""
    changed, told = changed or threading.Event(), set()
    while isinstance(found := _through_outages(check), Waiting):
        if found.reason and found.reason not in told:
            logger.info("%s", found.reason)
            told.add(found.reason)
        next_check = time.monotonic() + (every or _SECONDS_BETWEEN_CHECKS)
        try:
            while not changed.wait(deadline.next_wait(awaited)) and time.monotonic() < next_check:
                pass
        except DeadlineError as error:
            raise DeadlineError(f"{error} {found.reason}".rstrip()) from None
        time.sleep(_SECONDS_TO_SETTLE)
        changed.clear()
    return found


def dry_run(api: Api, manifests: Sequence[Object]) -> None:
    for manifest in manifests:
        # The server validates before it looks whether the name is taken.
        with suppress(ConflictError), _explaining_absence(api, kind := KINDS[manifest["kind"]]):
            api.create(kind, manifest, dry_run=True)


def replace(api: Api, identity: Identity, manifests: Sequence[Object], deadline: Deadline) -> None:
    """Never by an update, after which a Ready condition may be the old version's."""
    _delete(api, identity)
    _await_absence(api, identity, deadline)

    def create() -> Waiting | None:
        for manifest in manifests:
            _create(api, KINDS[manifest["kind"]], manifest)
        return None

    wait_until(create, deadline, f"Kubernetes to accept {identity.name}", every=1)


def remove(api: Api, identity: Identity) -> None:
    if _delete(api, identity):
        try:
            _await_absence(api, identity, Deadline(_SECONDS_TO_LEAVE))
        except DeadlineError as error:
            logger.warning("%s Kubernetes will finish the removal.", error)


def tidy(api: Api, identity: Identity) -> None:
    """Remove, where a failure to do so must not hide how the work itself went."""
    try:
        remove(api, identity)
    except GreenroomError as error:
        logger.warning("%s is left for the reaper: %s", identity.name, error)


def _through_outages(check: Callable[[], T | Waiting]) -> T | Waiting:
    try:
        return check()
    except ClusterOutageError as error:
        return Waiting(str(error))


def _create(api: Api, kind: Kind, manifest: Object) -> None:
    name = manifest["metadata"]["name"]
    try:
        with _explaining_absence(api, kind):
            api.create(kind, manifest)
    except ConflictError:
        # It is ours if an earlier attempt went through, and only its answer was lost.
        labels = (api.get(kind, name) or {"metadata": {}})["metadata"].get("labels", {})
        if labels.get(LAUNCH) != manifest["metadata"]["labels"][LAUNCH]:
            raise GreenroomError(
                f"The namespace {api.settings.namespace} has a {kind.name} named {name} that this installation "
                "did not create, so it is left alone. Delete it, or use another target.namespace."
            ) from None


def _delete(api: Api, identity: Identity) -> bool:
    """Whether there was anything."""
    found = [(kind, item) for kind in KINDS.values() for item in api.list(kind, identity.selector)]
    for kind, item in found:
        if not is_leaving(item):
            api.delete(kind, item)
    return bool(found)


def _await_absence(api: Api, identity: Identity, deadline: Deadline) -> None:
    def check() -> Waiting | None:
        return Waiting() if any(api.list(kind, identity.selector) for kind in KINDS.values()) else None

    with api.watching((JOB, INFERENCE_SERVICE), identity.selector) as changed:
        wait_until(check, deadline, f"the objects of {identity.owner} to be deleted", changed, every=1)


@contextmanager
def _explaining_absence(api: Api, kind: Kind) -> Iterator[None]:
    try:
        yield
    except AbsentError as error:
        namespace = api.settings.namespace
        fix = "Install KServe." if kind is INFERENCE_SERVICE else f"Create the namespace {namespace}."
        raise GreenroomError(f"{error} {fix}") from None
