"""vLLM: how many GPUs a model needs, how it is started, and whether and where it runs on this machine."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from greenroom.checkpoints.config import context_length, text_section
from greenroom.errors import BadInputError
from greenroom.formats.profiles import PROFILES, Profile
from greenroom.formats.units import format_bytes
from greenroom.settings.target import TargetSettings
from greenroom.submission.generation import Generation

# tests/support/vllm_facts.py has what was checked in this version's source.
VERSION = "0.35.0"
IMAGE = f"vllm/vllm-openai:v{VERSION}"
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1"}
# With an engine that batches on a GPU, a service holds more requests than the embedded one could.
MAX_REQUESTS = 256

_USABLE_SHARE = 0.9
# Activations, CUDA graphs and the driver, on each GPU.
_OVERHEAD_BYTES = 2 * 2**30
# The cache holds this many chats at once: the most clients of the usual load sweep.
_CHATS = 10
# The bare engine's routes take longer texts than a chat's.
_LEAST_CONTEXT = 4096
_CACHE_VALUE_BYTES = 2
# What this machine's live services have between them. The rest is for packaging, the judge and reward models.
_SERVICES_SHARE = 0.8
_GPU_FIELDS = "index,uuid,memory.total,memory.free,name"
_QUERY = ("nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader,nounits")


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    cache_bytes: int
    context: int
    heads: int
    key_value_heads: int
    # Of each matrix that is split by its columns, how many groups of columns share a scale.
    column_groups: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, config: Mapping[str, Any], weight_bytes: int, generation: Generation, profile: Profile
    ) -> Self:
        """From a config.json, before or after quantization."""
        text = text_section(config)

        def size(*names: str, default: int = 1) -> int:
            return next((text[name] for name in names if isinstance(text.get(name), int)), 0) or default

        heads, width = size("num_attention_heads", "n_head"), size("hidden_size", "n_embd")
        key_value_heads = size("num_key_value_heads", default=heads)
        head_width = size("head_dim", default=width // heads)
        one_prompt = generation.max_input_tokens + generation.max_output_tokens
        longest = context_length(config) or one_prompt
        context = max(one_prompt, min(longest, _LEAST_CONTEXT))
        values = 2 * size("num_hidden_layers", "n_layer") * key_value_heads * head_width
        columns = (heads * head_width, size("moe_intermediate_size", "intermediate_size", default=4 * width))
        return cls(
            weight_bytes=weight_bytes,
            cache_bytes=max(context, _CHATS * generation.tokens_of_one_chat) * values * _CACHE_VALUE_BYTES,
            context=context,
            heads=heads,
            key_value_heads=key_value_heads,
            column_groups=_groups_in(columns, width, PROFILES[profile].group_sizes),
        )

    def bytes_on_each(self, gpus: int) -> int:
        # With more GPUs than key-value heads, each GPU keeps a copy of one head's cache.
        cache = self.cache_bytes // min(gpus, self.key_value_heads)
        return self.weight_bytes // gpus + cache + _OVERHEAD_BYTES

    def splits_over(self, gpus: int) -> bool:
        shares_heads = self.key_value_heads % gpus == 0 or gpus % self.key_value_heads == 0
        return shares_heads and all(count % gpus == 0 for count in (self.heads, *self.column_groups))

    def gpus_needed(self, gpu: str, gpu_bytes: int, least: int, most: int) -> int:
        """The fewest that hold it and that tensor parallelism can split it over."""
        counts = [count for count in range(least, most + 1) if self.splits_over(count)]
        for count in counts:
            if self.bytes_on_each(count) <= _USABLE_SHARE * gpu_bytes:
                return count
        if not counts:
            raise BadInputError(
                f"The model cannot be split over {least} to {most} GPUs: the number must divide its {self.heads} "
                "attention heads, and with q4 its groups of columns. Change target.min_gpus or target.max_gpus."
            )
        raise BadInputError(
            f"The model does not fit on {gpu}. Split over {counts[-1]}, the most that it and target.max_gpus allow, "
            f"it needs {format_bytes(self.bytes_on_each(counts[-1]))} on each, of "
            f"{format_bytes(_USABLE_SHARE * gpu_bytes)} that can be used. "
            "Use --profile q4, fewer tokens or larger GPUs."
        )


def arguments(
    folder: str, name: str, port: int, footprint: Footprint, gpus: int, extra: Sequence[str]
) -> list[str]:
    """The quantization is read from the folder's config.json. Of a repeated flag, the last counts."""
    return [
        "serve",
        folder,
        # Only the front talks to it.
        "--host=127.0.0.1",
        f"--port={port}",
        f"--served-model-name={name}",
        # Or the repo's generation_config.json silently replaces our sampling defaults.
        "--generation-config=vllm",
        f"--max-model-len={footprint.context}",
        f"--tensor-parallel-size={gpus}",
        "--disable-uvicorn-access-log",
        *extra,
    ]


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
        share = min(_USABLE_SHARE, max(needed + 0.01, _SERVICES_SHARE / self.settings.max_live_services))
        # Its key guards only some routes, and by default it lets any site's pages call the others.
        extra = [f"--gpu-memory-utilization={share:.2f}", "--allowed-origins=[]", *self.settings.vllm_args]
        return [self.program, *arguments(folder, name, port, self.footprint, len(self.gpus), extra)]

    @property
    def variables(self) -> dict[str, str]:
        indices = ",".join(gpu.index for gpu in self.gpus)
        # In this order, CUDA numbers the GPUs as nvidia-smi does.
        return ENVIRONMENT | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indices}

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
        f"Install vllm=={VERSION} on a machine with a GPU, or set target.engine to embedded."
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


def _groups_in(columns: tuple[int, ...], width: int, sizes: tuple[int, ...]) -> tuple[int, ...]:
    if not sizes:
        return ()
    fitting = (size for size in sizes if all(count % size == 0 for count in (*columns, width)))
    group = next(fitting, min(sizes))
    return tuple(count // group for count in columns)
