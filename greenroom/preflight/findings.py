"""What preflight finds out about a submission. It stays on the record."""

from greenroom.schema import Value
from greenroom.submission.formatter import Formatter
from greenroom.submission.generation import Generation


class Estimate(Value):
    artifact_bytes: int
    # The least shared memory, or disk, that the files need on their way through packaging.
    packaging_bytes: int
    # The weights, and the key-value cache of ten chats at once.
    serving_bytes: int


class Findings(Value):
    commit: str | None
    architecture: str
    parameters: int
    source_bytes: int
    generation: Generation
    # None: the model's own chat template.
    formatter: Formatter | None
    reward_model: str
    # None for a folder or a URL, and where the service loads none.
    reward_commit: str | None = None
    warnings: tuple[str, ...] = ()
    estimate: Estimate | None = None
    # Of an adapter: what it is merged into.
    base_model: str | None = None
    base_commit: str | None = None
