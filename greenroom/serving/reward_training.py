"""Training a sequence classifier to score replies as people do. It needs only torch and transformers.

The head is first solved on the frozen model, which is all that a few thousand noisy votes can pay for. Epochs then
tune every layer from there (Kumar et al., 2022), and one is kept only if it does better on a validation fold.
"""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from greenroom.errors import GreenroomError
from greenroom.system import progress

logger = logging.getLogger(__name__)

# From contexts and their replies to a model's padded inputs.
Encode = Callable[[list[str], list[str]], Any]

_FOLDS = 10
_PENALTIES = (0.1, 0.3, 1, 3, 10, 30, 100, 300)
_EXAMPLES_IN_A_BATCH = {"cpu": 4, "cuda": 16}
_EXAMPLES_IN_A_STEP = 16
_LEARNING_RATE = 2e-5
# Its square is taken off the logit of the most marked token. In some tokens the mark is thousands of times weaker.
_ROOT_OF_CONTEXT_LOGIT = 170.0
# Of the pooled states, beside the first token's own, which the layer adds to them.
_POOLED_GAIN = 8.0


class Example(NamedTuple):
    """With one reply alone, it is a thumb up or down."""

    context: str
    chosen: str | None
    rejected: str | None
    # A hash. The examples of one conversation stay in one fold.
    conversation: int


def train(
    model: Any,
    encode: Encode,
    examples: Sequence[Example],
    device: torch.device,
    *,
    epochs: int | None = None,
    is_new: bool = True,
) -> None:
    """Changes `model`, which has one output. `is_new` says that it was no classifier before."""
    model.to(device).eval()
    reader = _Reader(model, encode)
    tells_texts_apart = "token_type_ids" in encode([examples[0].context], ["A reply."])
    can_pool = is_new and model.config.model_type == "bert" and tells_texts_apart
    if epochs is None:
        # Any other new head reads a single token, which tells little until the layers have been tuned.
        epochs = 2 if is_new and not can_pool else 0
    if not epochs:
        if can_pool:  # Its weights are exact, and would not survive tuning.
            _pool_the_reply(reader, examples)
        _solve_head(reader, examples)
        return
    ids = sorted({example.conversation for example in examples})
    kept_aside = set(ids[::_FOLDS])
    rest = [example for example in examples if example.conversation not in kept_aside]
    threshold = _solve_head(reader, rest)
    _tune(reader, rest, [each for each in examples if each.conversation in kept_aside], threshold, epochs)


class _Reader:
    def __init__(self, model: Any, encode: Encode) -> None:
        self.model, self._encode = model, encode
        *_, self.head = (m for m in model.modules() if isinstance(m, torch.nn.Linear) and m.out_features == 1)

    def batches(self, examples: Sequence[Example]) -> Iterator[tuple[Any, Tensor]]:
        """The inputs, and for each example a row that is 1 at its chosen reply and -1 at its rejected one."""
        size = _EXAMPLES_IN_A_BATCH[self.model.device.type]
        for start in range(0, len(examples), size):
            batch = examples[start : start + size]
            sides = [
                (row, sign, example.context, reply)
                for row, example in enumerate(batch)
                for sign, reply in ((1, example.chosen), (-1, example.rejected))
                if reply is not None
            ]
            rows, values, contexts, replies = map(list, zip(*sides, strict=True))
            signs = torch.zeros(len(batch), len(sides))
            signs[rows, range(len(sides))] = torch.tensor(values, dtype=signs.dtype)
            yield self._encode(contexts, replies).to(self.model.device), signs.to(self.model.device)

    def features(self, inputs: Any) -> Tensor:
        """What the head reads of each text."""
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, read: seen.append(read[0])):
            self.model(**inputs)
        if seen[0].ndim == 2:
            return seen[0]
        # A decoder's head reads every token, and the last that is not padding counts.
        is_text = inputs["input_ids"] != self.model.config.pad_token_id
        last = (is_text * torch.arange(is_text.shape[1], device=is_text.device)).argmax(1)
        return seen[0].take_along_dim(last[:, None, None], 1)[:, 0]

    def losses(self, examples: Sequence[Example], threshold: float) -> Iterator[Tensor]:
        """Bradley and Terry's, summed for each batch. A thumb compares its reply with the threshold."""
        for inputs, signs in self.batches(examples):
            yield softplus(-signs @ (self.model(**inputs).logits[:, 0] - threshold)).sum()


@torch.no_grad()
def _pool_the_reply(reader: _Reader, examples: Sequence[Example]) -> None:
    """Replaces the top third of a BERT with one layer that averages the reply's tokens into the first token.

    The top layers serve the task of pretraining, and the first token, which is all that the head reads, says little
    of a short reply after a long conversation. Only weights change, so the model stays a plain BERT.
    """
    bert, config = reader.model.bert, reader.model.config
    kept = 2 * config.num_hidden_layers // 3
    del bert.encoder.layer[kept + 1 :]
    config.num_hidden_layers = kept + 1
    layer = bert.encoder.layer[kept]
    attention = layer.attention.self
    plus, minus = _mark_the_context(bert)
    states: list[Tensor] = []
    with attention.key.register_forward_pre_hook(lambda _, read: states.append(read[0])):
        bert(**next(reader.batches(examples))[0])
    strongest = (states[0][..., plus] - states[0][..., minus]).max()

    for linear in (attention.query, attention.key, layer.output.dense):
        linear.weight.zero_()
        linear.bias.zero_()
    # Every head turns away from the marked tokens, and weighs all others alike.
    width = attention.attention_head_size
    attention.query.bias[::width] = -_ROOT_OF_CONTEXT_LOGIT * width**0.5
    attention.key.weight[::width, plus] = _ROOT_OF_CONTEXT_LOGIT / strongest
    attention.key.weight[::width, minus] = -_ROOT_OF_CONTEXT_LOGIT / strongest
    copies = ((attention.value, 1), (layer.attention.output.dense, _POOLED_GAIN), (bert.pooler.dense, 0.25))
    for linear, gain in copies:
        torch.nn.init.eye_(linear.weight).mul_(gain)
        linear.bias.zero_()
    for norm in (layer.attention.output.LayerNorm, layer.output.LayerNorm):
        norm.reset_parameters()


def _mark_the_context(bert: Any) -> list[int]:
    """Sets two dimensions aside, which no layer reads or writes. They differ in the context's tokens alone.

    BERT's own mark of the two texts fades from layer to layer. It takes two, as each norm shifts all dimensions.
    """
    embeddings = bert.embeddings
    norms = [module for module in bert.modules() if isinstance(module, torch.nn.LayerNorm)]
    # A few dimensions have large biases, and the model depends on them.
    pair: list[int] = (
        torch.stack([norm.bias.abs() for norm in norms]).sum(0).argsort(stable=True)[:2].tolist()
    )
    for norm in norms:
        norm.weight[pair], norm.bias[pair] = 1, 0
    for table in (
        embeddings.word_embeddings,
        embeddings.position_embeddings,
        embeddings.token_type_embeddings,
    ):
        table.weight[:, pair] = 0
    for layer in bert.encoder.layer:
        attention = layer.attention.self
        for reading in (attention.query, attention.key, attention.value, layer.intermediate.dense):
            reading.weight[:, pair] = 0
        for writing in (layer.attention.output.dense, layer.output.dense):
            writing.weight[pair], writing.bias[pair] = 0, 0
    embeddings.token_type_embeddings.weight[0, pair[0]] = embeddings.word_embeddings.weight.std()
    return pair


@torch.no_grad()
def _solve_head(reader: _Reader, examples: Sequence[Example]) -> float:
    """By ridge regression, with the penalty that does best across folds. Returns the score of a neutral thumb."""
    # Texts of like length need little padding.
    examples = sorted(examples, key=lambda each: sum(len(text or "") for text in each[:3]))
    read, done = [], 0
    for inputs, signs in reader.batches(examples):
        read.append(torch.cat([signs @ reader.features(inputs), signs.sum(1, keepdim=True)], 1).cpu())
        progress.report("Reading the examples", done := done + len(signs), len(examples))
    whole = torch.cat(read).double()
    if not whole.isfinite().all():
        raise GreenroomError("The base model's output is not a number, so its weights are broken.")
    # `thumbs` is 1 for a thumb up, -1 for one down, and 0 for a pair, in which whatever both replies share cancels.
    margins, thumbs = whole[:, :-1], whole[:, -1:]
    centre = (margins * thumbs).sum(0) / thumbs.abs().sum().clamp(min=1)
    margins = margins - thumbs * centre
    scale = margins.square().sum(1).mean().sqrt().clamp(min=1e-9)
    rows = torch.cat([margins / scale, thumbs], 1)
    folds = torch.tensor([example.conversation % _FOLDS for example in examples])

    def solved(rows: Tensor, penalty: float) -> Tensor:
        return _ridge(rows, torch.ones_like(rows[:, 0]), penalty)

    def error(penalty: float) -> float:
        foreseen = [rows[folds == fold] @ solved(rows[folds != fold], penalty) for fold in range(_FOLDS)]
        return float((torch.cat(foreseen) - 1).square().mean())

    # Twice the solution is Newton's first step on the logistic loss, so that scores are log-odds.
    solution = 2 * solved(rows, min(_PENALTIES, key=error))
    weight = solution[:-1] / scale
    reader.head.weight.copy_(weight[None])
    threshold = float(weight @ centre - solution[-1])
    if reader.head.bias is None:
        return threshold
    reader.head.bias.fill_(-threshold)
    return 0


def _ridge(rows: Tensor, wanted: Tensor, penalty: float) -> Tensor:
    gram = rows.T @ rows + penalty * torch.eye(rows.shape[1], dtype=rows.dtype)
    return torch.cholesky_solve((rows.T @ wanted)[:, None], torch.linalg.cholesky(gram))[:, 0]


def _tune(
    reader: _Reader, examples: list[Example], validation: list[Example], threshold: float, epochs: int
) -> None:
    """Without dropout, whose noise would differ between the two replies of a pair."""
    model, chance = reader.model, random.Random(0)

    @torch.no_grad()
    def checkpoint(epoch: int) -> tuple[float, dict[str, Tensor]]:
        loss = float(sum(reader.losses(validation, threshold))) / len(validation)
        logger.info("After %d of %d epochs, the validation loss is %.4f.", epoch, epochs, loss)
        return loss, {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}

    starts = range(0, len(examples), _EXAMPLES_IN_A_STEP)
    steps = epochs * len(starts)
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE)
    # Up for a tenth of the steps, then down to nothing.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(10 * (n + 1), steps - n) / steps)
    best = checkpoint(0)
    for epoch in range(1, epochs + 1):
        chance.shuffle(examples)
        for start in starts:
            for loss in reader.losses(examples[start : start + _EXAMPLES_IN_A_STEP], threshold):
                (loss / _EXAMPLES_IN_A_STEP).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            progress.report("Tuning", schedule.last_epoch, steps)
        best = min(best, checkpoint(epoch), key=lambda each: each[0])
    model.load_state_dict(best[1])
