"""What the rest of Greenroom knows about quantization, without importing torch."""

from dataclasses import dataclass
from typing import Literal, get_args

Profile = Literal["s0", "q4", "fp8", "none"]
PROFILES: tuple[Profile, ...] = get_args(Profile)

# Part of the weights' cache key: raise it whenever the same input would give other bytes.
QUANTIZER_VERSION = 3

# The default damage gate, as mean KL per token. benchmarks/damage_gates.py measures what it must separate.
MAX_DAMAGE_KL: dict[Profile, float] = {"s0": 0.02, "q4": 0.3, "fp8": 0.1}


@dataclass(frozen=True)
class Damage:
    """How far the quantized model's next-token distributions are from the original's."""

    kl: float
    top1_agreement: float
    # The share of the text's tokens that were the original's likeliest.
    original_accuracy: float | None = None
