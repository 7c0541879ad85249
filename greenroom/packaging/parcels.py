"""A build's parcels: for each output shard, what is downloaded before it and what can be deleted after it."""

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
class Parcel:
    name: str
    downloads: tuple[str, ...]
    spent: tuple[str, ...]
    # Room is taken before the downloads start, and comes back in two goes.
    bytes_taken: int
    bytes_spent: int
    bytes_uploaded: int


def parcels_of(weights: Weights, layout: Layout | None, done: Container[str] = ()) -> list[Parcel]:
    """With no layout, nothing is quantized."""
    sizes = weights.file_bytes
    if layout is None:
        return [unchanged_parcel(name, size) for name, size in sizes.items() if name not in done]
    missing = [shard for shard in layout.shards if shard.name not in done]
    return plan_parcels([Output(s.name, layout.file_bytes(s), s.sources) for s in missing], sizes)


def plan_parcels(outputs: Sequence[Output], source_bytes: Mapping[str, int]) -> list[Parcel]:
    """Each source is downloaded for its first use, and deleted after its last."""
    last_use = {source: output for output in outputs for source in output.sources}
    first_use = {source: output for output in reversed(outputs) for source in output.sources}
    parcels = []
    for output in outputs:
        downloads = tuple(source for source in output.sources if first_use[source] is output)
        spent = tuple(source for source in output.sources if last_use[source] is output)
        taken = output.bytes + sum(source_bytes[name] for name in downloads)
        parcels.append(
            Parcel(output.name, downloads, spent, taken, sum(source_bytes[n] for n in spent), output.bytes)
        )
    return parcels


def unchanged_parcel(name: str, size: int) -> Parcel:
    """A source shard that is uploaded as it is."""
    return Parcel(name, (name,), (), bytes_taken=size, bytes_spent=0, bytes_uploaded=size)


def least_room(parcels: Sequence[Parcel]) -> int:
    """With this much the parcels get through, though one after another."""
    held = most = 0
    for parcel in parcels:
        most = max(most, held + parcel.bytes_taken)
        held += parcel.bytes_taken - parcel.bytes_spent - parcel.bytes_uploaded
    return most
