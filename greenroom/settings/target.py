"""Which target to use, how much it can hold, and what only Kubernetes needs to know."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from greenroom.formats.schema import UserInput, suggestion

DEFAULT_IDLE_SECONDS = 1800.0
# Memory in GiB that each has at least, as the driver reports it.
GPU_MEMORY = {
    "T4": 15,
    "L4": 22,
    "A10G": 22,
    "A100-40GB": 40,
    "A40": 44,
    "L40S": 44,
    "A100-80GB": 80,
    "H100": 79,
    "H200": 139,
    "B200": 178,
}
# Of KServe's 52 characters for name and namespace, this leaves enough for a shortened name with `-profiler`.
_LONGEST_NAMESPACE = 33
_SECRET_WORDS = {"TOKEN", "SECRET", "PASSWORD", "KEY", "AUTH"}
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:]*:[^/\s]*@")

_Text = Annotated[str, Field(coerce_numbers_to_str=True)]


class Toleration(UserInput):
    key: str = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: _Text = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""


class ClusterSettings(UserInput):
    namespace: str = Field(
        "greenroom", max_length=_LONGEST_NAMESPACE, description="Kubernetes: where Jobs and services run."
    )
    credentials: str | None = Field(
        None,
        description="Kubernetes: a Kubernetes Credentials block. Empty: the pod's account, or KUBECONFIG.",
    )
    installation: _Text | None = Field(
        None,
        max_length=63,
        description="Kubernetes: labels this platform's objects, so no other reaps them. Empty: the registry's id.",
    )
    image: str = Field(
        "greenroom:latest", description="Kubernetes: Greenroom's image, for Jobs and the front."
    )
    vllm_image: str | None = Field(
        None, description="Kubernetes: vLLM's image. Empty: the version we checked."
    )
    service_account: str = Field(
        "greenroom-model",
        description="Kubernetes: the account of Jobs and services, with their pull secrets.",
    )
    s3_secret: str = Field(
        "greenroom-s3", description="Kubernetes: the Secret with the store's keys, if any."
    )
    tokens_secret: str = Field(
        "greenroom-tokens",
        description="Kubernetes: the Secret with GREENROOM_API_KEY, HF_TOKEN and Prefect's key.",
    )
    prefect_api_url: str | None = Field(
        None, description="Kubernetes: Prefect's API as a Job reaches it. Empty: PREFECT_API_URL."
    )
    gpu_type: str | None = Field(None, description="Kubernetes: such as H100. Empty: from the nodes' labels.")
    gpu_memory_gb: float | None = Field(
        None, gt=0, description="Kubernetes: GiB on one GPU, for a gpu_type that we do not know."
    )
    gpu_resource: str = Field("nvidia.com/gpu", description="Kubernetes: the resource that stands for a GPU.")
    replicas: int = Field(1, ge=1, description="Kubernetes: copies of each service.")
    reward_gpu: bool = Field(False, description="Kubernetes: give the reward model a GPU of its own.")
    profiler: Literal["auto", "own", "shared"] = Field(
        "auto",
        description="Kubernetes: profile a service of its own, the main one, or by whether GPUs are spare.",
    )
    node_selector: dict[str, _Text] = Field({}, description="Kubernetes: labels of the nodes to run on.")
    tolerations: tuple[Toleration, ...] = Field(
        (), description="Kubernetes: taints to run on, beside a GPU's."
    )
    labels: dict[str, _Text] = Field({}, description="Kubernetes: more labels for all that we create.")
    environment: dict[str, _Text] = Field({}, description="Kubernetes: more variables for every container.")
    resources: dict[Literal["job", "engine", "front"], dict[str, _Text]] = Field(
        {}, description="Kubernetes: such as {job: {memory: 64Gi}}, in place of our requests and limits."
    )
    volume_claims: dict[Annotated[str, Field(pattern="^/.")], str] = Field(
        {}, description="Kubernetes: claims to mount in Jobs and the front, by their path."
    )

    @field_validator("namespace", "installation")
    @classmethod
    def _is_a_name(cls, typed: str | None) -> str | None:
        if typed is not None and not re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", typed):
            raise ValueError(f"should be lower-case letters, digits and inner hyphens, not {typed!r}.")
        return typed

    @field_validator("node_selector", "labels", "environment", mode="before")
    @classmethod
    def _booleans_are_text(cls, typed: object) -> object:
        if not isinstance(typed, dict):
            return typed
        return {key: str(value).lower() if isinstance(value, bool) else value for key, value in typed.items()}

    @field_validator("environment")
    @classmethod
    def _holds_no_secret(cls, variables: dict[str, str]) -> dict[str, str]:
        for name, value in variables.items():
            if _SECRET_WORDS.intersection(name.upper().split("_")) or _URL_WITH_PASSWORD.search(value):
                raise ValueError(
                    f"the secret in {name} would be in every record and manifest. Pods get secrets only from "
                    "target.s3_secret and target.tokens_secret: docs/cluster.md lists their keys."
                )
        return variables

    @field_validator("prefect_api_url")
    @classmethod
    def _holds_no_password(cls, url: str | None) -> str | None:
        if url and _URL_WITH_PASSWORD.search(url):
            raise ValueError(
                "its password would be in every record and manifest. "
                "Put it in target.tokens_secret, as PREFECT_API_AUTH_STRING."
            )
        return url

    @model_validator(mode="after")
    def _gpu_is_known(self) -> Self:
        if self.gpu_type and not self.gpu_memory_gb and self.gpu_type.upper() not in GPU_MEMORY:
            raise ValueError(
                f"unknown gpu_type {self.gpu_type!r}. {suggestion(self.gpu_type.upper(), GPU_MEMORY)} "
                "Or set gpu_memory_gb."
            )
        return self


class TargetSettings(ClusterSettings):
    type: Literal["local", "kubernetes"] = Field("local", description="The kind of target.")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N, for jobs and local services.")
    slots: int = Field(
        1, ge=1, description="Heavy jobs (packaging and deploying, profiling, scoring) at once."
    )
    max_live_services: int = Field(4, ge=1, description="Beyond this many, the oldest service goes inactive.")
    shared_memory: str = Field("/dev/shm", description="Where jobs keep weights while there is room.")
    shared_memory_gb: float = Field(32, gt=0, description="The most of it that one job uses, in GB.")
    package_deadline: float = Field(3600, gt=0, description="Seconds for download, quantization and upload.")
    deploy_deadline: float = Field(900, gt=0, description="Seconds for a service to become ready.")
    idle_seconds: float = Field(
        DEFAULT_IDLE_SECONDS,
        ge=0,
        description="Local: the embedded engine unloads after this long idle. 0: never.",
    )
    engine: Literal["auto", "embedded", "vllm"] = Field(
        "auto", description="Local: what generates text. auto is vLLM where it and a GPU are found."
    )
    vllm_program: str = Field("vllm", description="Local: vLLM's command, by its name or its path.")
    vllm_args: tuple[str, ...] = Field((), description="More arguments for `vllm serve`, after ours.")
    min_gpus: int = Field(1, ge=1, le=64, description="The fewest GPUs that vLLM splits a model over.")
    max_gpus: int = Field(8, ge=1, le=64, description="The most GPUs that vLLM splits a model over.")

    @field_validator("device")
    @classmethod
    def _known_device(cls, typed: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device := typed.strip().lower()):
            raise ValueError(f"should be auto, cpu, cuda or cuda:N, not {typed!r:.40}.")
        return device

    @model_validator(mode="after")
    def _some_number_of_gpus_is_allowed(self) -> Self:
        if self.min_gpus > self.max_gpus:
            raise ValueError("min_gpus is above max_gpus. Lower the one, or raise the other.")
        return self
