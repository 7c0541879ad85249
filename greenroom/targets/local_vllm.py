"""vLLM on this machine: whether to use it, and on which GPUs."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass

from greenroom.errors import BadInputError
from greenroom.settings.target import TargetSettings
from greenroom.targets import vllm
from greenroom.targets.vllm import USABLE_SHARE, Footprint

_QUERY = (
    "nvidia-smi",
    "--query-gpu=index,uuid,memory.total,memory.free,name",
    "--format=csv,noheader,nounits",
)
# What the live services have between them. The rest is for packaging, the judge and reward models.
_SERVICES_SHARE = 0.8


@dataclass(frozen=True)
class _Gpu:
    index: str
    uuid: str
    bytes: int
    free_bytes: int
    name: str


@dataclass(frozen=True)
class VllmLaunch:
    program: str
    gpus: tuple[_Gpu, ...]
    footprint: Footprint
    settings: TargetSettings

    def command(self, folder: str, name: str, port: int) -> list[str]:
        # Left to itself it takes the whole GPU, which here it shares.
        needed = self.footprint.bytes_on_each(len(self.gpus)) / self.gpus[0].bytes
        share = min(USABLE_SHARE, max(needed + 0.01, _SERVICES_SHARE / self.settings.max_live_services))
        # Its key guards only some routes, and by default it lets any site's pages call the others.
        extra = [f"--gpu-memory-utilization={share:.2f}", "--allowed-origins=[]", *self.settings.vllm_args]
        return [self.program, *vllm.arguments(folder, name, port, self.footprint, len(self.gpus), extra)]

    @property
    def variables(self) -> dict[str, str]:
        indices = ",".join(gpu.index for gpu in self.gpus)
        # In this order, CUDA numbers the GPUs as nvidia-smi does.
        return vllm.ENVIRONMENT | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indices}

    @property
    def gpu_counts(self) -> dict[str, int]:
        return {self.gpus[0].name: len(self.gpus)}


def plan_vllm(settings: TargetSettings, footprint: Footprint) -> VllmLaunch | None:
    """None where the embedded engine serves."""
    if not (found := _find_vllm(settings)):
        return None
    program, gpus = found
    gpus.sort(key=lambda gpu: -gpu.free_bytes)
    alike = [gpu for gpu in gpus if gpu.name == gpus[0].name]
    most = min(settings.max_gpus, len(alike))
    count = footprint.gpus_needed(alike[0].name, alike[0].bytes, settings.min_gpus, most)
    return VllmLaunch(program, tuple(alike[:count]), footprint, settings)


def describe_vllm(settings: TargetSettings) -> str:
    if not (found := _find_vllm(settings)):
        return "The embedded engine serves"
    program, gpus = found
    return f"{program}, on {', '.join(gpu.name for gpu in gpus)}"


def _find_vllm(settings: TargetSettings) -> tuple[str, list[_Gpu]] | None:
    if settings.engine == "embedded":
        return None
    program = shutil.which(os.path.expanduser(settings.vllm_program))  # noqa: PTH111
    if program and (gpus := _usable_gpus(settings.device)):
        return os.path.abspath(program), gpus  # noqa: PTH100
    if settings.engine == "auto":
        return None
    lack = "nvidia-smi lists no GPU for target.device" if program else "there is no such program"
    raise BadInputError(
        f"target.engine is vllm, and target.vllm_program is {settings.vllm_program!r}, but {lack}. "
        f"Install vllm=={vllm.VERSION} on a machine with a GPU, or set target.engine to embedded."
    )


def _usable_gpus(device: str) -> list[_Gpu]:
    gpus = [] if device == "cpu" else _installed_gpus()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = [gpu for name in visible.split(",") for gpu in gpus if name.strip() in (gpu.index, gpu.uuid)]
    _, _, number = device.partition(":")
    return gpus[int(number) : int(number) + 1] if number else gpus


def _installed_gpus() -> list[_Gpu]:
    with suppress(OSError, subprocess.SubprocessError, ValueError):
        listing = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=30).stdout
        rows = (line.split(", ", 4) for line in listing.splitlines())
        return [_Gpu(i, uuid, int(total) << 20, int(free) << 20, name) for i, uuid, total, free, name in rows]
    return []
