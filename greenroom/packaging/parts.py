"""A build's parts: for each output shard, what is downloaded before it and what can be deleted after it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from greenroom.intake.weights import Weights
from greenroom.quantization.layout import Layout


@dataclass(frozen=True)
class Output:
    name: str
    bytes: int
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Part:
    name: str
    downloads: tuple[str, ...]
    spent: tuple[str, ...]
    # Room is taken before the downloads start, and comes back in two goes.
    bytes_taken: int
    bytes_spent: int
    bytes_uploaded: int


def parts_of(weights: Weights, layout: Layout | None, done: Container[str] = ()) -> list[Part]:
    """With no layout, nothing is quantized."""
    sizes = weights.file_bytes
    if layout is None:
        return [unchanged_part(name, size) for name, size in sizes.items() if name not in done]
    missing = [shard for shard in layout.shards if shard.name not in done]
    return plan_parts([Output(s.name, layout.file_bytes(s), s.sources) for s in missing], sizes)


def plan_parts(outputs: Sequence[Output], source_bytes: Mapping[str, int]) -> list[Part]:
    """Each source is downloaded for its first use, and deleted after its last."""
    last_use = {source: output for output in outputs for source in output.sources}
    first_use = {source: output for output in reversed(outputs) for source in output.sources}
    parts = []
    for output in outputs:
        downloads = tuple(source for source in output.sources if first_use[source] is output)
        spent = tuple(source for source in output.sources if last_use[source] is output)
        taken = output.bytes + sum(source_bytes[name] for name in downloads)
        parts.append(
            Part(output.name, downloads, spent, taken, sum(source_bytes[n] for n in spent), output.bytes)
        )
    return parts


def unchanged_part(name: str, size: int) -> Part:
    """A source shard that is uploaded as it is."""
    return Part(name, (name,), (), bytes_taken=size, bytes_spent=0, bytes_uploaded=size)


def least_room(parts: Sequence[Part]) -> int:
    """With this much the parts get through, though one after another."""
    held = most = 0
    for part in parts:
        most = max(most, held + part.bytes_taken)
        held += part.bytes_taken - part.bytes_spent - part.bytes_uploaded
    return most
