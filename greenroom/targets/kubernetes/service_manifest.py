"""The InferenceService, as data: vLLM and the chat front, as two containers of one pod."""

from greenroom.server_urls import is_url
from greenroom.serving.spec import ServiceSpec
from greenroom.settings.target import TargetSettings
from greenroom.submission.location import is_hub_id
from greenroom.targets import vllm
from greenroom.targets.footprint import Footprint
from greenroom.targets.kubernetes import pod_parts
from greenroom.targets.kubernetes.kinds import INFERENCE_SERVICE, Object
from greenroom.targets.kubernetes.ownership import Identity
from greenroom.targets.kubernetes.pod_parts import GIB

# KServe brings the weights to the containers of these names, and sends traffic to the second.
ENGINE, FRONT = "kserve-container", "transformer-container"
FETCHER = "reward-model"
_MODEL_FOLDER = "/mnt/models"
_HUB_CACHE = {"name": "hub-cache", "mountPath": "/var/cache/huggingface"}
_ENGINE_PORT, _FRONT_PORT = 8000, 8080
_FRONT_CPUS, _FRONT_MEMORY = (1, 4), (2 * GIB, 8 * GIB)
_SECONDS_BETWEEN_STARTUP_PROBES = 2
_ANNOTATIONS = {
    # The default is Knative, which scales to zero and may not be installed.
    "serving.kserve.io/deploymentMode": "Standard",
    "serving.kserve.io/autoscalerClass": "none",
    "prometheus.io/scrape": "true",
    "prometheus.io/port": str(_FRONT_PORT),
    # Of a workload identity, only KServe's own download has any use.
    "eks.amazonaws.com/skip-containers": f"{ENGINE},{FRONT},{FETCHER}",
}


def service_manifests(
    identity: Identity, spec: ServiceSpec, footprint: Footprint, gpus: int, launch: str
) -> list[Object]:
    settings = identity.settings
    # Tensor-parallel workers talk through shared memory.
    shared = gpus * GIB
    containers = [_engine(settings, spec, footprint, gpus, shared), _front(settings, spec)]
    metadata = identity.metadata(launch, _ANNOTATIONS)
    # Users come through the gateway, so it gets no ingress.
    metadata["labels"]["networking.kserve.io/visibility"] = "cluster-local"
    predictor: Object = {
        "minReplicas": identity.replicas,
        "maxReplicas": identity.replicas,
        **pod_parts.pod_spec(settings, identity.name, shared, containers),
    }
    predictor["volumes"].append({"name": _HUB_CACHE["name"], "emptyDir": {}})
    if spec.generation.uses_reward_model and is_hub_id(spec.reward_model):
        predictor["initContainers"] = [_fetcher(settings)]
    in_pod = {
        "aliases": tuple(dict.fromkeys([*spec.aliases, identity.name])),
        "model_path": _MODEL_FOLDER,
        "engine_url": f"http://127.0.0.1:{_ENGINE_PORT}",
        "device": "cuda" if settings.reward_gpu else "cpu",
        "max_requests": vllm.MAX_REQUESTS,
    }
    return [
        pod_parts.spec_map(identity.metadata(launch), spec.model_copy(update=in_pod)),
        INFERENCE_SERVICE.manifest(metadata, spec={"predictor": predictor}),
    ]


def _engine(
    settings: TargetSettings, spec: ServiceSpec, footprint: Footprint, gpus: int, shared: int
) -> Object:
    arguments = vllm.arguments(
        _MODEL_FOLDER, spec.model_name, _ENGINE_PORT, footprint, gpus, settings.vllm_args
    )
    memory = (8 * gpus * GIB, 16 * gpus * GIB + shared + footprint.weight_bytes)
    resources = pod_parts.resources(settings, "engine", cpus=(2 * gpus, 8 * gpus), memory=memory, gpus=gpus)
    # The weights land on the node's disk.
    resources["requests"].setdefault("ephemeral-storage", pod_parts.quantity(footprint.weight_bytes + GIB))
    # The kubelet cannot reach a port on loopback, so this probe runs inside the container.
    health = f"import http.client as h; c = h.HTTPConnection('127.0.0.1:{_ENGINE_PORT}'); c.request('GET', '/health')"
    probe = {"exec": {"command": ["python3", "-c", f"{health}; exit(c.getresponse().status != 200)"]}}
    # Without its last slash, a prefix also matches longer names.
    weights = {"STORAGE_URI": f"{spec.model_path.rstrip('/')}/"}
    return {
        "name": ENGINE,
        "image": settings.vllm_image or vllm.IMAGE,
        "command": ["vllm"],
        "args": [pod_parts.literal(argument) for argument in arguments],
        "env": pod_parts.variables(settings, vllm.ENVIRONMENT | weights),
        "resources": resources,
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        "securityContext": {"allowPrivilegeEscalation": False},
        **_probes(settings, probe),
    }


def _fetcher(settings: TargetSettings) -> Object:
    """It alone has the Hub's token, and it has ended before the pod takes a request."""
    return _with_hub_cache(pod_parts.our_container(settings, FETCHER, "greenroom.serving.fetch_reward")) | {
        "env": [
            *pod_parts.variables(
                settings, {"HF_HOME": _HUB_CACHE["mountPath"], "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            ),
            *pod_parts.from_secret(settings.tokens_secret, "HF_TOKEN"),
        ],
        "resources": pod_parts.resources(settings, "front", cpus=_FRONT_CPUS, memory=_FRONT_MEMORY, gpus=0),
    }


def _with_hub_cache(container: Object) -> Object:
    return container | {"volumeMounts": [*container["volumeMounts"], dict(_HUB_CACHE)]}


def _front(settings: TargetSettings, spec: ServiceSpec) -> Object:
    arguments = ["--host=0.0.0.0", f"--port={_FRONT_PORT}", "--open-metrics"]
    keys = ["GREENROOM_API_KEY", *["GREENROOM_REWARD_KEY"] * is_url(spec.reward_model)]
    values = {"HF_HOME": _HUB_CACHE["mountPath"], "OMP_NUM_THREADS": str(_FRONT_CPUS[1])}
    return _with_hub_cache(pod_parts.our_container(settings, FRONT, "greenroom.serving", arguments)) | {
        "ports": [{"name": "http", "containerPort": _FRONT_PORT, "protocol": "TCP"}],
        "env": [
            *pod_parts.variables(settings, values),
            *pod_parts.from_secret(settings.tokens_secret, *keys),
        ],
        "resources": pod_parts.resources(
            settings, "front", cpus=_FRONT_CPUS, memory=_FRONT_MEMORY, gpus=int(settings.reward_gpu)
        ),
        **_probes(settings, {"httpGet": {"path": "/health", "port": _FRONT_PORT}}),
    }


def _probes(settings: TargetSettings, action: Object) -> Object:
    """Starting may take until the deadline, and a service that is merely busy is not restarted."""
    probe = action | {"timeoutSeconds": 10}
    tries = int(settings.deploy_deadline / _SECONDS_BETWEEN_STARTUP_PROBES) + 1
    return {
        "startupProbe": probe | {"periodSeconds": _SECONDS_BETWEEN_STARTUP_PROBES, "failureThreshold": tries},
        "readinessProbe": probe | {"periodSeconds": 5, "failureThreshold": 3},
        "livenessProbe": probe | {"periodSeconds": 20, "failureThreshold": 6},
    }
