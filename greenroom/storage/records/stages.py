"""The pipeline's stages, and how one went."""

from greenroom.formats.schema import FrozenModel

STAGES = ("preflight", "package", "deploy", "stress", "score", "profile", "verdict")


class Stage(FrozenModel):
    name: str
    seconds: float
    cached: bool = False
    attempts: int = 1
    error: str | None = None
    steps: tuple["Stage", ...] = ()
