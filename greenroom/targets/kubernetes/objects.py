"""Creating and removing an owner's objects, and waiting for the cluster to act on them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
from greenroom.targets.kubernetes.ownership import LAUNCH, Identity

logger = logging.getLogger(__name__)

KINDS = {kind.name: kind for kind in (JOB, INFERENCE_SERVICE, CONFIG_MAP)}
_SECONDS_TO_LEAVE = 90


T = TypeVar("T")

# A proxy can drop a watch without a word.
_SECONDS_BETWEEN_LOOKS = 10.0
_SECONDS_TO_SETTLE = 0.1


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

    ResourceEvents(api, (), "", f"Kubernetes to accept {identity.name}").until(create, deadline, every=1)


def remove(api: Api, identity: Identity) -> None:
    if _delete(api, identity):
        try:
            _await_absence(api, identity, Deadline(_SECONDS_TO_LEAVE))
        except DeadlineError as error:
            logger.warning("%s Kubernetes will finish the removal.", error)


@contextmanager
def removed_on_failure(api: Api, identity: Identity) -> Iterator[None]:
    try:
        yield
    except BaseException:
        tidy(api, identity)
        raise


def tidy(api: Api, identity: Identity) -> None:
    """Remove, where a failure to do so must not hide how the work itself went."""
    try:
        remove(api, identity)
    except GreenroomError as error:
        logger.warning("%s is left for the reaper: %s", identity.name, error)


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
    def look() -> Waiting | None:
        return Waiting() if any(api.list(kind, identity.selector) for kind in KINDS.values()) else None

    awaited = f"the objects of {identity.owner} to be deleted"
    ResourceEvents(api, (JOB, INFERENCE_SERVICE), identity.selector, awaited).until(look, deadline, every=1)


@contextmanager
def _explaining_absence(api: Api, kind: Kind) -> Iterator[None]:
    try:
        yield
    except AbsentError as error:
        fix = (
            "Install KServe."
            if kind is INFERENCE_SERVICE
            else f"Create the namespace {api.settings.namespace}."
        )
        raise GreenroomError(f"{error} {fix}") from None


@dataclass(frozen=True)
class Waiting:
    # What is in the way, if that is worth telling.
    pending_reason: str = ""


@dataclass(frozen=True)
class ResourceEvents:
    api: Api
    kinds: Sequence[Kind]
    labels: str
    awaited: str

    def until(self, look: Callable[[], T | Waiting], deadline: Deadline, every: float | None = None) -> T:
        changed, told = threading.Event(), set()
        with ExitStack() as watches:
            for kind in self.kinds:
                watches.enter_context(self.api.watching(kind, self.labels, changed))
            while isinstance(seen := _through_outages(look), Waiting):
                if seen.pending_reason and seen.pending_reason not in told:
                    logger.info("%s", seen.pending_reason)
                    told.add(seen.pending_reason)
                try:
                    self._sleep(changed, deadline, every or _SECONDS_BETWEEN_LOOKS)
                except DeadlineError as error:
                    raise DeadlineError(f"{error} {seen.pending_reason}".rstrip()) from None
        return seen

    def _sleep(self, changed: threading.Event, deadline: Deadline, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not changed.wait(deadline.next_wait(self.awaited)) and time.monotonic() < end:
            pass
        time.sleep(_SECONDS_TO_SETTLE)
        changed.clear()


def _through_outages(look: Callable[[], T | Waiting]) -> T | Waiting:
    try:
        return look()
    except ClusterOutageError as error:
        return Waiting(str(error))
