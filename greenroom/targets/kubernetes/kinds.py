"""The kinds of object that we use, and what we do with each. deployments/kubernetes/rbac.yaml grants that."""

from dataclasses import dataclass
from typing import Any

Object = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    name: str
    api_version: str
    plural: str
    verbs: tuple[str, ...]
    is_namespaced: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str) -> str:
        root = f"/{'apis' if self.group else 'api'}/{self.api_version}"
        return (
            f"{root}/namespaces/{namespace}/{self.plural}" if self.is_namespaced else f"{root}/{self.plural}"
        )

    def manifest(self, metadata: Object, **content: object) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **content}


_MANAGE = ("get", "list", "watch", "create", "delete")

JOB = Kind("Job", "batch/v1", "jobs", _MANAGE)
INFERENCE_SERVICE = Kind("InferenceService", "serving.kserve.io/v1beta1", "inferenceservices", _MANAGE)
CONFIG_MAP = Kind("ConfigMap", "v1", "configmaps", ("get", "list", "create", "patch", "delete"))
POD = Kind("Pod", "v1", "pods", ("list", "watch"))
POD_LOG = Kind("Pod log", "v1", "pods/log", ("get",))
EVENT = Kind("Event", "v1", "events", ("list",))
QUOTA = Kind("ResourceQuota", "v1", "resourcequotas", ("list",))
NODE = Kind("Node", "v1", "nodes", ("list",), is_namespaced=False)

NEEDED = (JOB, INFERENCE_SERVICE, CONFIG_MAP, POD, POD_LOG, EVENT, QUOTA)


def condition(found: Object, name: str) -> Object:
    """An object's status condition of this type, or an empty one."""
    return next((c for c in found.get("status", {}).get("conditions", ()) if c["type"] == name), {})


def holds(found: Object, name: str) -> bool:
    return condition(found, name).get("status") == "True"


def is_leaving(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]
