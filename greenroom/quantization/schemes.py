"""How each profile is written down in the compressed-tensors format. Needs no torch."""

from dataclasses import dataclass
from typing import Any

from greenroom.quantization.families import UNQUANTIZED
from greenroom.quantization.headers import TensorSpec


@dataclass(frozen=True)
class Scheme:
    """Symmetric weights with a scale for each row, or for each group of a row's columns."""

    bits: int
    group_size: int | None = None
    floating: bool = False

    def stored_as(self, weight: TensorSpec) -> list[TensorSpec]:
        """The tensors that take a weight's place: its codes, its scales and, if packed, its shape."""
        rows, columns = weight.shape
        scales = TensorSpec(
            f"{weight.name}_scale", weight.dtype, (rows, columns // (self.group_size or columns))
        )
        if self.floating:
            return [TensorSpec(weight.name, "F8_E4M3", weight.shape), scales]
        packed = TensorSpec(f"{weight.name}_packed", "I32", (rows, columns * self.bits // 32))
        return [packed, scales, TensorSpec(f"{weight.name}_shape", "I64", (2,))]

    def quantization_config(self) -> dict[str, Any]:
        file_format = "float-quantized" if self.floating else "pack-quantized"
        numbers = {"num_bits": self.bits, "type": "float" if self.floating else "int", "symmetric": True}
        weights = numbers | {"strategy": "channel", "dynamic": False}
        if self.group_size:
            weights |= {"strategy": "group", "group_size": self.group_size, "actorder": "weight"}
        activations = numbers | {"strategy": "token", "dynamic": True} if self.floating else None
        group = {
            "targets": ["Linear"],
            "format": file_format,
            "weights": weights,
            "input_activations": activations,
        }
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": file_format,
            "config_groups": {"group_0": group},
            "ignore": list(UNQUANTIZED),
        }


def scheme_in(config: dict[str, Any]) -> Scheme | None:
    """The scheme that a model's config.json declares; None if the model is not quantized."""
    if not config.get("quantization_config"):
        return None
    (group,) = config["quantization_config"]["config_groups"].values()
    weights = group["weights"]
    return Scheme(weights["num_bits"], weights.get("group_size"), weights["type"] == "float")
