"""The package Job, as data."""

import math

from greenroom.packaging.spec import JobSpec
from greenroom.targets.kubernetes import pod_parts
from greenroom.targets.kubernetes.kinds import JOB, Object
from greenroom.targets.kubernetes.ownership import Identity
from greenroom.targets.kubernetes.pod_parts import GIB

CONTAINER = "package"
FLOW_RUN, WORK = "greenroom/flow-run", "greenroom/work"

_CPUS = (2, 8)
# Python, torch and CUDA, before any weights.
_BASE_BYTES = 6 * GIB
_LARGEST_TENSOR_BYTES = 4 * GIB
_SLACK_BYTES = GIB // 4
# Should nobody come back for a finished Job, Kubernetes removes it.
_KEPT_SECONDS = 24 * 3600


def job_manifests(identity: Identity, spec: JobSpec, prefect_api_url: str, launch: str) -> list[Object]:
    settings, recipe = identity.settings, spec.recipe
    # Shards pass through, so a model larger than the budget needs no more than the budget.
    shared = min(
        recipe.source_bytes + recipe.staging_bytes + recipe.estimated_bytes,
        round(settings.shared_memory_gb * 1e9),
    )
    shared += _SLACK_BYTES
    largest = max(file.bytes for file in recipe.inputs.values())
    # Shared memory counts against the limit. A tensor is held as read, and in float32.
    memory = shared + _BASE_BYTES + 3 * min(largest, _LARGEST_TENSOR_BYTES)
    gpus = 0 if settings.device == "cpu" or recipe.profile == "none" else 1

    container = pod_parts.our_container(settings, CONTAINER, "greenroom.flows.package_job")
    container["volumeMounts"].append({"name": "shm", "mountPath": settings.shared_memory})
    container["resources"] = pod_parts.resources(
        settings, "job", cpus=_CPUS, memory=(memory, memory), gpus=gpus
    )
    values = {
        "PREFECT_API_URL": prefect_api_url,
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # torch would start a thread for each of the node's cores.
        "OMP_NUM_THREADS": str(_CPUS[1]),
    }
    container["env"] = [
        *pod_parts.variables(settings, values),
        *pod_parts.from_secret(settings.s3_secret, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        *pod_parts.from_secret(
            settings.tokens_secret, "HF_TOKEN", "PREFECT_API_KEY", "PREFECT_API_AUTH_STRING"
        ),
    ]
    metadata = identity.metadata(launch, {FLOW_RUN: str(spec.flow_run_id), WORK: recipe.work_key})
    job = {
        "activeDeadlineSeconds": math.ceil(settings.package_deadline),
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        # Its tasks retry outages themselves. Only a pod that was evicted or preempted is replaced.
        "backoffLimit": 0,
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
            ]
        },
        "template": {
            "metadata": {"labels": metadata["labels"]},
            "spec": {
                "restartPolicy": "Never",
                **pod_parts.pod_spec(settings, identity.name, shared, [container]),
            },
        },
    }
    return [pod_parts.spec_map(metadata, spec), JOB.manifest(metadata, spec=job)]
