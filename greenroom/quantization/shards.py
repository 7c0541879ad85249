"""The order of work: which tensors go into which output shard, and which source files each one needs."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from greenroom.quantization import families
from greenroom.quantization.headers import SINGLE_FILE


@dataclass(frozen=True)
class Step:
    """Tensors that a forward pass uses together: the embedding, one block, or the head with all the rest."""

    tensors: tuple[str, ...]
    block: int | None = None


@dataclass(frozen=True)
class Shard:
    name: str
    steps: tuple[Step, ...]
    sources: tuple[str, ...]

    @property
    def tensors(self) -> list[str]:
        return [name for step in self.steps for name in step.tensors]


def embedding_among(names: list[str]) -> str:
    """Of tied weights, either one may be the one that was saved."""
    return next(filter(families.is_embedding, names), None) or next(filter(families.is_head, names))


def head_among(names: list[str]) -> str:
    """As in transformers, a stored head wins over a config that ties it to the embedding."""
    return next(filter(families.is_head, names), None) or embedding_among(names)


def plan_steps(names: list[str]) -> list[Step]:
    embedding = embedding_among(names)
    blocks: defaultdict[int | None, list[str]] = defaultdict(list)
    for name in sorted(set(names) - {embedding}):
        blocks[families.block_of(name)].append(name)
    rest = blocks.pop(None, [])
    numbers = sorted(number for number in blocks if number is not None)
    return [Step((embedding,)), *(Step(tuple(blocks[n]), n) for n in numbers), Step(tuple(rest))]


def plan_shards(weight_map: Mapping[str, str]) -> list[Shard]:
    """A new shard starts with each step that needs a new source file, so the last one can go on its way."""
    runs: list[list[Step]] = []
    seen: set[str] = set()
    for step in plan_steps(list(weight_map)):
        files = {weight_map[name] for name in step.tensors}
        if files - seen:
            runs.append([])
        seen |= files
        runs[-1].append(step)
    return [
        Shard(
            SINGLE_FILE if len(runs) == 1 else f"model-{number:05}-of-{len(runs):05}.safetensors",
            tuple(steps),
            tuple(dict.fromkeys(weight_map[name] for step in steps for name in step.tensors)),
        )
        for number, steps in enumerate(runs, start=1)
    ]


def index_json(weight_map: Mapping[str, str], total_bytes: int) -> str:
    return json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2) + "\n"
