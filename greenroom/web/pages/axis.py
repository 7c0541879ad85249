"""A scale with round numbers on it."""

import math
from dataclasses import dataclass
from typing import Self

_MOST_STEPS = 6


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: tuple[float, ...]

    @classmethod
    def around(cls, low: float, high: float) -> Self:
        span = (high - low) or 1
        unit = 10 ** math.floor(math.log10(span / _MOST_STEPS))
        step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= _MOST_STEPS)
        counts = range(math.ceil(low / step), math.floor((low + span) / step) + 1)
        return cls(low, low + span, tuple(round(count * step, 10) for count in counts))

    def at(self, value: float) -> str:
        """As a length in SVG, held to the axis's ends."""
        return f"{min(max((value - self.low) / (self.high - self.low), 0), 1):.2%}"
