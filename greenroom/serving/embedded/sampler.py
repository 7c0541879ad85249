"""From logits to tokens, in vLLM's order: bias, penalties, temperature, min_p, top_k, top_p."""

from collections.abc import Collection, Sequence

import torch

from greenroom.serving.engine import Sampling

# Below this, dividing by the temperature overflows, and the outcome is the likeliest token anyway.
_GREEDY_BELOW = 1e-5


def adjust(
    logits: torch.Tensor,
    sampling: Sampling,
    prompt: Sequence[int],
    outputs: Sequence[Sequence[int]],
    end_tokens: Collection[int],
) -> torch.Tensor:
    """Apply bias and penalties. `logits` has a row for each of `outputs`, which are equally long."""
    logits = logits.to(torch.float32, copy=True)
    if sampling.logit_bias:
        logits[:, list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))
    if sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1:
        used = torch.tensor(outputs, dtype=torch.long, device=logits.device)
        counts = torch.zeros_like(logits).scatter_add_(1, used, logits.new_ones(used.shape))
        if (penalty := sampling.repetition_penalty) != 1:
            seen = counts > 0
            seen[:, list(prompt)] = True
            logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if len(outputs[0]) < sampling.min_tokens:
        logits[:, list(end_tokens)] = -torch.inf
    return logits


def draw(logits: torch.Tensor, sampling: Sampling, uniforms: Sequence[float]) -> torch.Tensor:
    """A token for each row. Its own number from [0, 1) is the only chance in it, so seeds hold in a batch."""
    if sampling.temperature < _GREEDY_BELOW:
        return logits.argmax(-1)
    tokens = None
    if sampling.top_k > 0 or sampling.top_p < 1:
        vocabulary = logits.shape[-1]
        logits, tokens = logits.topk(sampling.top_k if 0 < sampling.top_k < vocabulary else vocabulary)
    # Relative to the likeliest token, which weighs 1.
    weights = ((logits - logits.amax(-1, keepdim=True)) / sampling.temperature).exp()
    if sampling.min_p:
        weights = weights * (weights >= sampling.min_p)
    if sampling.top_p < 1:
        running = weights.cumsum(-1)
        weights[:, 1:] *= running[:, :-1] < sampling.top_p * running[:, -1:]
    running = weights.cumsum(-1, dtype=torch.float64)
    chosen = torch.searchsorted(running, running.new_tensor(uniforms)[:, None] * running[:, -1:], right=True)
    chosen = chosen.clamp(max=running.shape[-1] - 1)
    return (chosen if tokens is None else tokens.gather(-1, chosen))[:, 0]
