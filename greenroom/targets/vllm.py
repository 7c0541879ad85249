"""How vLLM is started, on a cluster and on one machine alike, and how many GPUs a model needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from greenroom.checkpoints.config import context_length, text_section
from greenroom.errors import BadInputError
from greenroom.formats.profiles import Profile
from greenroom.formats.units import format_bytes
from greenroom.submission.generation import Generation

# tests/support/vllm_facts.py has what was checked in this version's source.
VERSION = "0.35.0"
IMAGE = f"vllm/vllm-openai:v{VERSION}"
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1"}
# With an engine that batches on a GPU, a service holds more requests than the embedded one could.
MAX_REQUESTS = 256


USABLE_SHARE = 0.9
# Activations, CUDA graphs and the driver, on each GPU.
_OVERHEAD_BYTES = 2 * 2**30
# The cache holds this many chats at once: the most clients of the usual load sweep.
_CHATS = 10
# The bare engine's routes take longer texts than a chat's.
_LEAST_CONTEXT = 4096
_CACHE_VALUE_BYTES = 2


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
            column_groups=_groups_in(columns, width) if profile == "q4" else (),
        )

    def bytes_on_each(self, gpus: int) -> int:
        # With more GPUs than key-value heads, each GPU keeps a copy of one head's cache.
        return (
            self.weight_bytes // gpus + self.cache_bytes // min(gpus, self.key_value_heads) + _OVERHEAD_BYTES
        )

    def splits_over(self, gpus: int) -> bool:
        shares_heads = self.key_value_heads % gpus == 0 or gpus % self.key_value_heads == 0
        return shares_heads and all(count % gpus == 0 for count in (self.heads, *self.column_groups))

    def gpus_needed(self, gpu: str, gpu_bytes: int, least: int, most: int) -> int:
        """The fewest that hold it and that tensor parallelism can split it over."""
        counts = [count for count in range(least, most + 1) if self.splits_over(count)]
        for count in counts:
            if self.bytes_on_each(count) <= USABLE_SHARE * gpu_bytes:
                return count
        if not counts:
            raise BadInputError(
                f"The model cannot be split over {least} to {most} GPUs: the number must divide its {self.heads} "
                "attention heads, and with q4 its groups of columns. Change target.min_gpus or target.max_gpus."
            )
        raise BadInputError(
            f"The model does not fit on {gpu}. Split over {counts[-1]}, the most that it and target.max_gpus allow, "
            f"it needs {format_bytes(self.bytes_on_each(counts[-1]))} on each, of "
            f"{format_bytes(USABLE_SHARE * gpu_bytes)} that can be used. Use --profile q4, fewer tokens or larger GPUs."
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


def _groups_in(columns: tuple[int, ...], width: int) -> tuple[int, ...]:
    group = next((size for size in (128, 64) if all(count % size == 0 for count in (*columns, width))), 32)
    return tuple(count // group for count in columns)
