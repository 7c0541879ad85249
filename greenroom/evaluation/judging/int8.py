"""A classifier with 8-bit linear layers, for the CPU: a quarter of the memory, and faster with VNNI."""

import gc
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)

_WEIGHTS_IN_A_PASS = 100_000_000
# Narrower layers, such as a classifier's head, cost nothing and stay exact.
_NARROWEST = 256


class Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight, scale = _quantize_rows(linear.weight.detach().float())
        self._scale = scale.T
        self._bias = (
            torch.zeros(()) if linear.bias is None else linear.bias.detach().to(torch.float32, copy=True)
        )
        # Without these instructions, torch multiplies integers in a plain loop.
        self._has_fast_integers = bool(torch.cpu.get_capabilities().get("avx512_vnni"))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(end_dim=-2)
        if self._has_fast_integers:
            rows, row_scale = _quantize_rows(rows)
            product = torch._int_mm(rows, self._weight.T).float().mul_(row_scale)
        else:
            product = rows @ self._weight.float().T
        return product.mul_(self._scale).add_(self._bias).view(*inputs.shape[:-1], -1)


def load_as_int8(load: Callable[[], M]) -> M:
    """Convert the model that `load` maps from its files, without ever holding all of its weights.

    Pages of a mapped file stay resident until the whole mapping goes. So each pass reads its share
    of the layers from a mapping of its own, and then drops that.
    """
    model = load()
    passes: dict[int, list[str]] = {}
    weights = 0
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and min(layer.weight.shape) >= _NARROWEST:
            passes.setdefault(weights // _WEIGHTS_IN_A_PASS, []).append(name)
            weights += layer.weight.numel()
    for names in passes.values():
        layers = dict(load().named_modules())
        for name in names:
            model.set_submodule(name, Int8Linear(cast(nn.Linear, layers[name])))
        del layers
        gc.collect()
    return model.float()


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scale = matrix.abs().amax(dim=1, keepdim=True).clamp_(min=1e-12).div_(127)
    return matrix.div(scale).round_().to(torch.int8), scale
