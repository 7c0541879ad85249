"""What preflight finds out about a submission. It stays on the record."""

from greenroom.schema import Value
from greenroom.submission.formatter import Formatter
from greenroom.submission.generation import Generation


class Findings(Value):
    commit: str | None
    architecture: str
    parameters: int
    source_bytes: int
    generation: Generation
    # None: the model's own chat template.
    formatter: Formatter | None
    reward_model: str
    warnings: tuple[str, ...] = ()
