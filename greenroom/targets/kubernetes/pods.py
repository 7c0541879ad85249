"""What pods say of themselves. KServe's own status misses image pulls and a crash of the front."""

from collections.abc import Sequence
from contextlib import suppress

from greenroom.errors import GreenroomError
from greenroom.targets.base import LAST_LINES, ended
from greenroom.targets.kubernetes.api import EVENT, POD, Api, Object, condition
from greenroom.targets.kubernetes.manifests import CONTAINER, ENGINE, FETCHER, FRONT

_IMAGES = "Check target.image, target.vllm_image and the pull secrets of target.service_account."
# Reasons for waiting that more waiting will not end, each with its fix.
_FATAL_REASONS = {
    "ImagePullBackOff": _IMAGES,
    "InvalidImageName": _IMAGES,
    "ErrImageNeverPull": _IMAGES,
    "CreateContainerConfigError": "",
    "CreateContainerError": "",
    "RunContainerError": "",
}
_PARTS = {CONTAINER: "job", ENGINE: "engine", FRONT: "front", FETCHER: "front"}


def container_statuses(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def fatal_reason(pod: Object) -> GreenroomError | None:
    for container in container_statuses(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if (reason := waiting.get("reason")) in _FATAL_REASONS:
            said = waiting.get("message", "").rstrip(".")
            return GreenroomError(
                f"{_named(pod, container)} cannot start: {reason}: {said}. {_FATAL_REASONS[reason]}".rstrip()
            )
    return None


def crash(api: Api, pod: Object, lines: Sequence[str] | None = None) -> GreenroomError | None:
    """The first container that has failed, even if it has been started again. `lines` stand in for its log."""
    for container in container_statuses(pod):
        now, before = (container.get(key, {}).get("terminated", {}) for key in ("state", "lastState"))
        end = now or before
        if not end.get("exitCode"):
            continue
        how = f"ended with exit status {end['exitCode']}."
        if end.get("reason") == "OOMKilled":
            part = _PARTS.get(container["name"])
            advice = (
                f"Raise target.resources.{part}.memory." if part else "Raise its limit in KServe's settings."
            )
            how = f"ran out of memory (OOMKilled). {advice}"
        if lines is None:
            lines = log_of(api, pod, container["name"], tailLines=LAST_LINES, previous=not now).splitlines()
        lines = lines or end.get("message", "").splitlines()
        return ended(f"{_named(pod, container)} {how}", end["exitCode"], lines)
    return None


def rejection(pod: Object) -> GreenroomError | None:
    """Why its node refused it or put it out. Its containers then tell nothing, or only that they were killed."""
    status = pod.get("status", {})
    if status.get("phase") != "Failed" or not status.get("reason"):
        return None
    said = status.get("message", "").strip().rstrip(".")
    return GreenroomError(
        f"The pod {pod['metadata']['name']} was ended by its node: {status['reason']}: {said}."
    )


def lacks_room(pod: Object) -> bool:
    scheduled = condition(pod, "PodScheduled")
    return scheduled.get("status") == "False" and "Insufficient" in scheduled.get("message", "")


def pending_reason(api: Api, name: str, pods: Sequence[Object]) -> str:
    """What keeps the pods of the Job or service `name` from being created, placed or started."""
    for pod in pods:
        if (scheduled := condition(pod, "PodScheduled")).get("status") == "False":
            why = scheduled.get("message", "none fits")
            return f"The pod {pod['metadata']['name']} waits for a node: {why}"
    if any(pod.get("status", {}).get("phase") != "Pending" for pod in pods):
        return ""
    # A quota, a missing account or a missing volume shows only in events.
    warnings = [
        event
        for event in api.list(EVENT, fields="type=Warning")
        if f"{event['involvedObject'].get('name')}-".startswith(f"{name}-")
    ]
    latest = max(warnings, key=lambda event: event.get("lastTimestamp") or "", default=None)
    return f"{name} is held up: {latest.get('reason')}: {latest.get('message')}" if latest else ""


def log_of(api: Api, pod: Object, container: str, **query: object) -> str:
    """Empty if the container has not started, or its node is out of reach."""
    name = pod["metadata"]["name"]
    path = f"{POD.path(api.settings.namespace, name)}/log"
    with suppress(GreenroomError):
        data = api.request("GET", path, f"read the log of {name}", {"container": container, **query})
        return data.decode(errors="replace")
    return ""


def _named(pod: Object, container: Object) -> str:
    return f"The container {container['name']} of the pod {pod['metadata']['name']}"
