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

    @classmethod
    def begun(cls, name: str, attempts: int) -> "Stage":
        """It has an error until it ends, so one that is killed reads as unfinished."""
        return cls(name=name, seconds=0, attempts=attempts, error="It has not finished.")

    @property
    def has_ended(self) -> bool:
        return self.error is None or self.seconds > 0
