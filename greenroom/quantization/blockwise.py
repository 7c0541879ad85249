"""A forward pass that holds one block's weights at a time.

The model is transformers' own, built without weights. Its blocks are swapped for stand-ins that note
their arguments, so masks, rotary positions, scaling and soft caps are each family's own.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from greenroom.checkpoints import families
from greenroom.checkpoints.headers import TensorSpec
from greenroom.checkpoints.tensors import Checkpoint, row_runs
from greenroom.errors import GreenroomError
from greenroom.quantization import rounding
from greenroom.quantization.layout import embedding_among, head_among
from greenroom.quantization.plan import scheme_in
from greenroom.quantization.rounding import require_finite

_EMBEDDING_ELEMENTS = 1 << 21
_HEAD_ROWS = 2048
# The names of an expert's gate, up and down projections.
_PROJECTIONS = {"mixtral": ("w1", "w3", "w2")}
_USUAL_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class _StandIn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self.answer: Tensor | None = None

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.answer is not None:
            return self.answer
        self.calls.append((args, kwargs))
        return hidden


class _Experts(nn.ModuleList):
    """transformers fuses all experts into two tensors, which hides each expert's input from a hook."""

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


class BlockwiseModel:
    """Runs a checkpoint, quantized or not, on token sequences. `hidden` is their state between blocks."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        sequences: Sequence[Sequence[int] | Sequence[Sequence[int]]],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """In place of a sequence there may be a batch of them, of one length."""
        self._checkpoint, self._device, self.dtype = checkpoint, device, dtype
        self._scheme = scheme_in(checkpoint.config)
        self._sequences = [torch.atleast_2d(torch.tensor(sequence, device="cpu")) for sequence in sequences]
        self._model = _without_weights(checkpoint.config, device)
        self._decoder = self._model.base_model
        self._blocks = self._decoder.layers
        self._stand_ins = [_StandIn() for _ in self._blocks]
        self._decoder.layers = nn.ModuleList(self._stand_ins)
        self._norm, self._decoder.norm = self._decoder.norm, nn.Identity()
        self.hidden: list[Tensor] = []
        for sequence in self._sequences:
            blank = torch.zeros(*sequence.shape, self._model.config.hidden_size, device=device, dtype=dtype)
            self._decoder(inputs_embeds=blank, use_cache=False)

    def twin(self) -> Self:
        """A second pass over the same sequences. It shares the blocks, and has hidden states of its own."""
        twin = copy.copy(self)
        twin.hidden = list(self.hidden)
        return twin

    def has_block(self, number: int) -> bool:
        return number < len(self._blocks)

    def embed(self) -> None:
        """Start the pass, keeping only those rows of the embedding that the sequences use."""
        name = embedding_among(self._checkpoint.tensors)
        assert name
        used, positions = torch.cat([s.flatten() for s in self._sequences]).unique(return_inverse=True)
        rows = []
        for run in row_runs(self._checkpoint.tensors[name], _EMBEDDING_ELEMENTS):
            values = self._checkpoint.read(name, used.device, run)
            require_finite(name, values)  # A tied embedding is not checked otherwise until the very end.
            rows.append(values[used[(used >= run.start) & (used < run.stop)] - run.start])
        embedding = self._model.get_input_embeddings()
        embedding.padding_idx = None
        with _holding(embedding, {"weight": torch.cat(rows).to(self._device, self.dtype)}):
            flat = positions.to(self._device).split([s.numel() for s in self._sequences])
            parts = [part.view(s.shape) for part, s in zip(flat, self._sequences, strict=True)]
            self.hidden = [self._decoder(input_ids=part, use_cache=False).last_hidden_state for part in parts]
        for stand_in in self._stand_ins:
            del stand_in.calls[len(self._sequences) :]

    @contextmanager
    def block(self, number: int, names: Iterable[str]) -> Iterator[nn.Module]:
        """The block, holding the weights of these names (the original's) while the context lasts."""
        block = self._blocks[number]
        stored = {families.name_in_block(name): name for name in names}
        weights = {
            name: self._weight(stored.get(name, f"layers.{number}.{name}"), empty.shape)
            for name, empty in block.state_dict().items()
        }
        with _holding(block, weights):
            yield block

    def advance(self, number: int, sequence: int) -> None:
        """Take one sequence through a block that holds its weights."""
        args, kwargs = self._stand_ins[number].calls[sequence]
        self.hidden[sequence] = self._blocks[number](self.hidden[sequence], *args, **kwargs)

    def logits(self) -> Iterator[Tensor]:
        """End the pass: every token's logits, for one slice of the vocabulary after another."""
        names = list(self._checkpoint.tensors)
        norm = next(filter(families.is_final_norm, names), "model.norm.weight")
        with _holding(self._norm, {"weight": self._weight(norm, self._norm.weight.shape)}):
            self._stand_ins[-1].answer = self._norm(torch.cat(self.hidden, dim=1))
        head = self._checkpoint.tensors[head_among(names) or "lm_head.weight"]
        blank = torch.zeros(1, 1, head.shape[1], device=self._device, dtype=self.dtype)
        for rows in row_runs(head, _HEAD_ROWS * head.shape[1]):
            weight = self._checkpoint.read(head.name, self._device, rows).to(self.dtype)
            with _holding(self._model.get_output_embeddings(), {"weight": weight}):
                yield self._model(inputs_embeds=blank, use_cache=False).logits[0]

    def _weight(self, name: str, shape: Sequence[int]) -> Tensor:
        weight = TensorSpec(name, "F32", tuple(shape))
        if self._scheme is None or not families.is_projection(name):
            return self._read(weight).to(self.dtype)
        stored, scale, *_ = map(self._read, self._scheme.stored_as(weight))
        return rounding.decode(stored, scale, self._scheme).to(self.dtype)

    def _read(self, wanted: TensorSpec) -> Tensor:
        found = self._checkpoint.tensors.get(wanted.name)
        if found is None or found.shape != wanted.shape:
            raise GreenroomError(
                f"The weights in {self._checkpoint.folder} have no {wanted.name} of shape {list(wanted.shape)}, "
                "which config.json calls for. Save the whole model again."
            )
        return self._checkpoint.read(wanted.name, self._device)


def _without_weights(config: dict[str, Any], device: torch.device) -> Any:
    settings = {k: v for k, v in families.text_config(config).items() if k != "quantization_config"}
    parsed = transformers.AutoConfig.for_model(**settings)
    with torch.device("meta"):
        # The config does not get to pick attention code, which could come from another repo.
        model = transformers.AutoModelForCausalLM.from_config(
            parsed, dtype=torch.float32, attn_implementation=None, trust_remote_code=False
        )
    # Buffers that no checkpoint holds, such as rotary frequencies, are computed as when transformers loads.
    for module in model.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty_like(buffer, device=device))
            with device:
                model._init_weights(module)
    scheme = scheme_in(config)
    for block in model.base_model.layers:
        if fused := getattr(block.mlp, "experts", None):
            block.mlp.experts = _Experts(fused.down_proj, fused.act_fn, parsed.model_type)
        for name, module in block.named_modules():
            if scheme and scheme.floating and families.is_projection(f"layers.0.{name}.weight"):
                module.register_forward_pre_hook(lambda _, inputs: rounding.round_activations(inputs[0]))
    return model.eval().requires_grad_(False)


@contextmanager
def _holding(module: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    empty = {name: _swap(module, name, weight) for name, weight in weights.items()}
    try:
        yield
    finally:
        weights.clear()
        for name, tensor in empty.items():
            _swap(module, name, tensor)


def _swap(module: nn.Module, name: str, tensor: Tensor) -> Tensor:
    """Returns the parameter or buffer that was there."""
    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    before: Tensor = getattr(owner, attribute)
    is_parameter = isinstance(before, nn.Parameter)
    setattr(owner, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
    return before
