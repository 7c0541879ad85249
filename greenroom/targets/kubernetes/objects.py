"""Creating and removing an owner's objects."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from greenroom.errors import DeadlineError, GreenroomError
from greenroom.targets.kubernetes.api import Api
from greenroom.targets.kubernetes.failures import AbsentError, ConflictError
from greenroom.targets.kubernetes.kinds import CONFIG_MAP, INFERENCE_SERVICE, JOB, Kind, Object, is_leaving
from greenroom.targets.kubernetes.ownership import LAUNCH, Identity
from greenroom.targets.kubernetes.vigil import Vigil, Waiting
from greenroom.waiting import Deadline

logger = logging.getLogger(__name__)

KINDS = {kind.name: kind for kind in (JOB, INFERENCE_SERVICE, CONFIG_MAP)}
_SECONDS_TO_LEAVE = 90


def rehearse(api: Api, manifests: Sequence[Object]) -> None:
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

    Vigil(api, (), "", f"Kubernetes to accept {identity.name}").until(create, deadline, every=1)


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
    Vigil(api, (JOB, INFERENCE_SERVICE), identity.selector, awaited).until(look, deadline, every=1)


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
