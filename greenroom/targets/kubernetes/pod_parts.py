"""What the pods of Jobs and services have in common."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from greenroom.schema import Value
from greenroom.settings.target import TargetSettings
from greenroom.targets.kubernetes.kinds import CONFIG_MAP, Object

GIB = 2**30
_SPEC_FOLDER, _SPEC_NAME = "/etc/greenroom", "spec.json"
SPEC_FILE = f"{_SPEC_FOLDER}/{_SPEC_NAME}"


def spec_map(metadata: Object, spec: Value) -> Object:
    """Whatever people typed travels in this file, and never in a command or a variable."""
    return CONFIG_MAP.manifest(metadata, immutable=True, data={_SPEC_NAME: spec.model_dump_json()})


def pod_spec(settings: TargetSettings, name: str, shared_bytes: int, containers: list[Object]) -> Object:
    claims = [
        {"name": f"claim-{number}", "persistentVolumeClaim": {"claimName": claim}}
        for number, claim in enumerate(settings.volume_claims.values())
    ]
    return {
        "serviceAccountName": settings.service_account,
        "automountServiceAccountToken": False,
        # A Service named vllm would set VLLM_PORT, which vLLM reads.
        "enableServiceLinks": False,
        "nodeSelector": settings.node_selector,
        "tolerations": tolerations(settings),
        "containers": containers,
        "volumes": [
            {"name": "spec", "configMap": {"name": name}},
            # Or the container gets 64 MiB.
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": quantity(shared_bytes)}},
            *claims,
        ],
    }


def tolerations(settings: TargetSettings) -> list[Object]:
    gpu = {"key": settings.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
    return [gpu, *(toleration.model_dump(exclude_defaults=True) for toleration in settings.tolerations)]


def our_container(settings: TargetSettings, name: str, module: str, arguments: Sequence[str] = ()) -> Object:
    claims = [{"name": f"claim-{n}", "mountPath": path} for n, path in enumerate(settings.volume_claims)]
    return {
        "name": name,
        "image": settings.image,
        "command": ["python", "-P", "-m", module],
        "args": [SPEC_FILE, *arguments],
        "volumeMounts": [{"name": "spec", "mountPath": _SPEC_FOLDER, "readOnly": True}, *claims],
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def variables(settings: TargetSettings, values: Mapping[str, str]) -> list[Object]:
    return [
        {"name": name, "value": literal(value)} for name, value in {**values, **settings.environment}.items()
    ]


def from_secret(secret: str, *names: str) -> list[Object]:
    """Optional, as a pod with a workload identity has no keys, and a public model needs no token."""
    return [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name, "optional": True}}}
        for name in names
    ]


def resources(
    settings: TargetSettings,
    part: Literal["job", "engine", "front"],
    *,
    cpus: tuple[int, int],
    memory: tuple[int, int],
    gpus: int,
) -> Object:
    """From pairs of request and limit. Both are always set, or KServe fills in 1 CPU and 2 GiB."""
    fixed = ({settings.gpu_resource: str(gpus)} if gpus else {}) | settings.resources.get(part, {})
    return {
        bound: {"cpu": str(cpu), "memory": quantity(size), **fixed}
        for bound, cpu, size in zip(("requests", "limits"), cpus, memory, strict=True)
    }


def quantity(size: float) -> str:
    return f"{math.ceil(size / 2**20)}Mi"


def literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in commands and variables, and turns `$$` into `$`."""
    return text.replace("$", "$$")
