"""The order of work: which tensors go into which output shard, and which source files each one needs."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from greenroom.quantization import families
from greenroom.quantization.weight_files import shard_names


@dataclass(frozen=True)
class Segment:
    """Tensors that a forward pass uses together: the embedding, one block, or the head with all the rest."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    block: int | None = None


@dataclass(frozen=True)
class Shard:
    name: str
    segments: tuple[Segment, ...]
    sources: tuple[str, ...]

    @property
    def writes(self) -> list[str]:
        return [name for segment in self.segments for name in segment.writes]


def embedding_among(names: Collection[str]) -> str | None:
    """Of tied weights, either one may be the one that was saved."""
    return next(filter(families.is_embedding, names), None) or next(filter(families.is_head, names), None)


def head_among(names: Collection[str]) -> str | None:
    """As in transformers, a stored head wins over a config that ties it to the embedding."""
    return next(filter(families.is_head, names), None) or embedding_among(names)


def plan_segments(names: Collection[str]) -> list[Segment]:
    """An embedding that is also the head is written last, so that no output is needed after its own segment."""
    embedding = embedding_among(names)
    assert embedding
    early = () if embedding == head_among(names) else (embedding,)
    blocks: defaultdict[int | None, list[str]] = defaultdict(list)
    for name in sorted(set(names) - set(early)):
        blocks[families.block_of(name)].append(name)
    numbers = [*sorted(number for number in blocks if number is not None), None]
    return [Segment((embedding,), early), *(Segment(tuple(blocks[n]), tuple(blocks[n]), n) for n in numbers)]


def plan_shards(weight_map: Mapping[str, str]) -> list[Shard]:
    """A new shard starts with each segment that needs a new source file, so the last one can go on its way."""
    runs: list[list[Segment]] = [[]]
    seen: set[str] = set()
    for segment in plan_segments(weight_map):
        files = {weight_map[name] for name in segment.reads}
        if files - seen and any(earlier.writes for earlier in runs[-1]):
            runs.append([])
        seen |= files
        runs[-1].append(segment)
    return [
        Shard(
            file,
            tuple(segments),
            tuple(dict.fromkeys(weight_map[name] for segment in segments for name in segment.reads)),
        )
        for file, segments in zip(shard_names(len(runs)), runs, strict=True)
    ]
