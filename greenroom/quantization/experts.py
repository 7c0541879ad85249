"""A mixture's experts as plain Linear modules, named as checkpoints name them.

transformers fuses all experts into two tensors, which hides each expert's input from a hook.
"""

import torch
from torch import Tensor, nn

_PROJECTIONS = {"mixtral": ("w1", "w3", "w2")}
_USUAL_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Experts(nn.ModuleList):
    def __init__(self, fused_down: Tensor, activation: nn.Module, family: str) -> None:
        count, hidden, inner = fused_down.shape
        self._names = _PROJECTIONS.get(family, _USUAL_PROJECTIONS)
        self._activate = activation.forward  # Not as a module, which would count as one more expert.
        sizes = dict(zip(self._names, [(hidden, inner), (hidden, inner), (inner, hidden)], strict=True))
        super().__init__(
            nn.ModuleDict({name: nn.Linear(*size, bias=False, device="meta") for name, size in sizes.items()})
            for _ in range(count)
        )

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden)
        for number in chosen.unique().tolist():
            tokens, rank = torch.where(chosen == number)
            gate, up, down = (self[number].get_submodule(name) for name in self._names)
            inputs = hidden[tokens]
            outputs = down(self._activate(gate(inputs)) * up(inputs)) * shares[tokens, rank, None]
            mixed.index_add_(0, tokens, outputs.to(mixed.dtype))
        return mixed
