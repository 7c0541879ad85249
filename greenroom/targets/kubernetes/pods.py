"""What pods say of themselves. KServe's own status misses image pulls and a crash of the front."""

import re
from collections.abc import Sequence
from contextlib import suppress

from greenroom.errors import GreenroomError, TransientError
from greenroom.targets.base import ended
from greenroom.targets.kubernetes.api import EVENT, POD, Api, Object, condition
from greenroom.targets.kubernetes.manifests import CONTAINER, ENGINE, FETCHER, FRONT, INITIALIZER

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
_LOG_LINES = 2000
# The storage initializer ends with status 1 whatever went wrong, so only its words tell an outage.
_S3_OUTAGE = re.compile(
    r"Could not connect to the endpoint|(Connect|Read) timeout|Connection (was closed|broken|reset)"
    r"|Max Retries Exceeded|error occurred \((429|5\d\d|SlowDown|InternalError|ServiceUnavailable|RequestTimeout)\)"
)
_S3_ADVICE = (
    "KServe takes the keys, the endpoint and the region from the Secret that target.service_account lists, "
    "and not from the store's settings: see docs/cluster.md."
)
# KServe warns of these at reconciles that go on all the same: no Istio, and a write that lost a race.
_HARMLESS = re.compile("VirtualService CRD not present|the object has been modified")
# A Job can end between the reading of its status and that of its events. The next check tells the cause.
_ENDS_OF_A_JOB = ("BackoffLimitExceeded", "DeadlineExceeded")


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
            lines = log_of(api, pod, container["name"], tailLines=_LOG_LINES, previous=not now).splitlines()
        lines = lines or end.get("message", "").splitlines()
        error = ended(f"{_named(pod, container)} {how}", end["exitCode"], lines)
        if container["name"] != INITIALIZER or end.get("reason") == "OOMKilled":
            return error
        kind = TransientError if _S3_OUTAGE.search(str(error)) else GreenroomError
        return kind(f"{error}\n{_S3_ADVICE}")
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


def pending_reason(api: Api, owner: Object, pods: Sequence[Object]) -> str:
    """What keeps the pods of a Job or service from being created, placed or started. Raises if that will last."""
    for pod in pods:
        if (scheduled := condition(pod, "PodScheduled")).get("status") == "False":
            why = scheduled.get("message", "none fits")
            return f"The pod {pod['metadata']['name']} waits for a node: {why}"
    if any(map(_has_started, pods)) or not (warning := _latest_warning(api, owner, pods)):
        return ""
    said = f"{owner['metadata']['name']} is held up: {warning.get('reason')}: {warning.get('message')}"
    if "violates PodSecurity" in said:
        raise GreenroomError(
            f"{said}. Greenroom's own containers meet `restricted`. Give the one that is named such a "
            "securityContext where it is added to the pod, or lower the namespace's level."
        )
    return said


def whole_log(api: Api, pod: Object) -> str:
    """The last lines of each container, and of the run before if it was started again."""
    parts = []
    for container in container_statuses(pod):
        name, state = container["name"], container.get("state", {})
        # While it waits to start again, its log is still that of the run before.
        has_earlier = "terminated" in container.get("lastState", {}) and "waiting" not in state
        for previous in (True, False) if has_earlier else (False,):
            if log := log_of(api, pod, name, tailLines=_LOG_LINES, previous=previous):
                parts.append(
                    f"==> {pod['metadata']['name']} {name}{', before its restart' * previous}\n{log}"
                )
    return "".join(parts)


def log_of(api: Api, pod: Object, container: str, **query: object) -> str:
    """Empty if the container has not started, or its node is out of reach."""
    name = pod["metadata"]["name"]
    path = f"{POD.path(api.settings.namespace, name)}/log"
    with suppress(GreenroomError):
        data = api.request("GET", path, f"read the log of {name}", {"container": container, **query})
        return data.decode(errors="replace")
    return ""


def _has_started(pod: Object) -> bool:
    """A pod is still Pending while its weights are downloaded."""
    is_running = any("running" in container.get("state", {}) for container in container_statuses(pod))
    return is_running or pod.get("status", {}).get("phase") != "Pending"


def _latest_warning(api: Api, owner: Object, pods: Sequence[Object]) -> Object | None:
    """A quota, a missing account or a missing volume shows only in events. Those of a namesake stay for an hour."""
    metadata = owner["metadata"]
    # Once there are pods, whatever kept them from being created is past.
    uids = {each["metadata"]["uid"] for each in pods or [owner]}
    creators = re.compile(rf"{metadata['name']}-predictor(-\w+)?")

    def is_ours(event: Object) -> bool:
        about = event["involvedObject"]
        is_of_creator = not pods and creators.fullmatch(about.get("name", ""))
        return about.get("uid") in uids or bool(
            is_of_creator and _time_of(event) >= metadata["creationTimestamp"]
        )

    warnings = filter(is_ours, api.list(EVENT, fields="type=Warning"))
    return max(filter(_holds_up, warnings), key=_time_of, default=None)


def _holds_up(warning: Object) -> bool:
    return warning.get("reason") not in _ENDS_OF_A_JOB and not _HARMLESS.search(warning.get("message", ""))


def _time_of(event: Object) -> str:
    return str(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])


def _named(pod: Object, container: Object) -> str:
    return f"The container {container['name']} of the pod {pod['metadata']['name']}"
