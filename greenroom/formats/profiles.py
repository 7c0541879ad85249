"""What the rest of Greenroom knows about quantization, without importing torch."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

# Part of the weights' cache key: raise one whenever the same input and profile would give other bytes.
QUANTIZER_VERSIONS = {"plain": 3, "calibrated": 4}


@dataclass(frozen=True)
class ProfileSpec:
    # What the form says of it.
    label: str
    # None: the weights stay as they are.
    bits: int | None
    floating: bool = False
    # By GPTQ, on the tokens of a text.
    calibrated: bool = False
    # How many columns may share a scale. The first that suits every layer is used. Empty: a whole row does.
    group_sizes: tuple[int, ...] = ()
    # The default gate, as mean KL per token. benchmarks/damage_gates.py measures what it must separate.
    max_damage_kl: float | None = None

    def __post_init__(self) -> None:
        is_rounded = self.bits in (None, 8) and not self.calibrated and not self.group_sizes
        is_gptq = self.bits == 4 and self.calibrated and self.group_sizes and not self.floating
        if not (is_rounded or is_gptq):
            raise ValueError(
                "The quantizer rounds whole rows to 8 bits, or calibrates groups of 4-bit integers."
            )
        if self.quantizes and self.max_damage_kl is None:
            raise ValueError("A profile that quantizes needs a bound for its damage.")

    @property
    def quantizes(self) -> bool:
        return self.bits is not None

    @property
    def version(self) -> int:
        return QUANTIZER_VERSIONS["calibrated" if self.calibrated else "plain"]

    @property
    def column_multiple(self) -> int:
        """A matrix's columns must fill whole groups, or else whole words of packed integers."""
        if self.group_sizes:
            return min(self.group_sizes)
        return 32 // self.bits if self.bits and not self.floating else 1


PROFILES = {
    "s0": ProfileSpec("8-bit weights", bits=8, max_damage_kl=0.02),
    # vLLM's Marlin kernels take these group sizes.
    "q4": ProfileSpec("4-bit weights", bits=4, calibrated=True, group_sizes=(128, 64, 32), max_damage_kl=0.3),
    "fp8": ProfileSpec("for GPUs that have FP8", bits=8, floating=True, max_damage_kl=0.1),
    "none": ProfileSpec("as they are", bits=None),
}


def quantizing_profiles() -> list[str]:
    return [name for name, spec in PROFILES.items() if spec.quantizes]


class _OneOfProfiles:
    """Lists the names in a JSON schema, of which Prefect's form makes a drop-down."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {"enum": list(PROFILES)}


# A key of PROFILES.
Profile = Annotated[str, _OneOfProfiles()]


# How the name of a damage's text begins.
BUILT_IN_TEXT, OWN_TEXT = "built-in", "data"
MAX_DAMAGE_CHATS = 120


@dataclass(frozen=True)
class Damage:
    """How far the quantized model's next-token distributions are from the original's."""

    kl: float
    top1_agreement: float
    # The share of the text's tokens that were the original's likeliest.
    original_accuracy: float | None = None
    # Of `kl`, at 95%, over chats. Early records have neither it nor what follows.
    interval: tuple[float, float] | None = None
    # The name of the chats, with a hash of them.
    text: str | None = None
    chats: int | None = None
    tokens: int | None = None
    # Those of the text that the first look leaves for a second.
    unread_chats: int = 0

    def __str__(self) -> str:
        agreement = f"top-1 agreement {self.top1_agreement:.1%}"
        if self.interval is None:
            return f"KL {self.kl:.2g}, {agreement}"
        low, high = self.interval
        return f"KL {self.kl:.2g} (95% interval {low:.2g} to {high:.2g}), {agreement}, on {self.source}"

    @property
    def is_on_own_data(self) -> bool:
        return (self.text or "").startswith(OWN_TEXT)

    @property
    def source(self) -> str:
        return f"{self.chats} {'of your conversations' if self.is_on_own_data else 'built-in chats'}"

    def outcome(self, bound: float) -> Literal["pass", "fail", "undecided"]:
        low, high = self.interval or (self.kl, self.kl)
        if high <= bound:
            return "pass"
        return "undecided" if low <= bound else "fail"

    def needs_second_look(self, bound: float) -> bool:
        return self.unread_chats > 0 and self.outcome(bound) == "undecided"
