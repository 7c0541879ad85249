"""GPTQ (Frantar et al., 2022). Pure tensor functions: the device is the input's, and no value is read back.

Columns are rounded one by one, the most active first, and each rounding error is made up for by the columns
still to come. With the Hessian H = L D L^T in order of rising activity, column j is best aimed at
w_j + sum over i > j of L_ij (w_i - q_i), and missing that aim costs D_j. So one Cholesky factor is enough.

Groups are runs of adjacent columns with scales chosen beforehand, so inference needs no reindexing.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from greenroom.quantization.rounding import storable

_LOWEST, _HIGHEST = -8, 7
# Candidate scales, as shares of the one that just covers its group.
_SHRINKS = (1.1, 1.05, 1.0, 0.96, 0.92, 0.88, 0.84, 0.8)
_PANEL = 64
_FIRST_TOKEN_SHARE = 0.15


@dataclass(frozen=True)
class Feedback:
    """How errors pass between columns. `lower` is L, in the order of `order`; `costs` is D, in the weight's."""

    order: Tensor
    lower: Tensor
    costs: Tensor


def token_weights(states: Tensor) -> Tensor:
    """What to multiply each token by, so that all count the same. A few are huge, and would be all that is seen.

    Where `states` is a batch of sequences, first tokens count for more, since all later ones attend to them.
    """
    weights: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True).clamp_(min=1e-20).reciprocal_()
    if states.dim() == 3:
        weights[:, 0] *= math.sqrt(1 + _FIRST_TOKEN_SHARE * states.shape[1])
    return weights


def accumulate(hessian: Tensor, inputs: Tensor, band: slice) -> None:
    """Add inputs of (tokens, columns) to a band of the Hessian's rows, as far as the diagonal.

    The inputs may be bfloat16: a product is rounded once, far below the damping, and summed in float32.
    """
    hessian[band, : band.stop].add_(inputs[:, band].T @ inputs[:, : band.stop])


def factor(hessian: Tensor, damping: float) -> tuple[Feedback, Tensor]:
    """From a Hessian's lower half. The second result says whether it worked."""
    activity = hessian.diagonal()
    order = activity.argsort(stable=True)
    ordered = hessian.tril(-1)
    ordered = ordered + ordered.T
    for axis in (0, 1):  # One copy at a time: each is 4 GB for a 24B model.
        ordered = ordered.index_select(axis, order)
    # The share of the mean keeps dead columns in play: they are rounded plainly, not zeroed.
    ordered.diagonal().copy_((activity * (1 + damping) + 0.1 * damping * activity.mean())[order])
    lower, failure = torch.linalg.cholesky_ex(ordered)
    pivots = lower.diagonal().clone()
    worked = (failure == 0) & pivots.isfinite().all()
    return Feedback(order, lower.div_(pivots), pivots.square()[order.argsort()]), worked


def regress(hessian: Tensor, products: Tensor, damping: float) -> Tensor:
    """The weight that best maps inputs to targets, from targets^T inputs. All zeros if there is no solution."""
    feedback, worked = factor(hessian, damping)
    solve = functools.partial(torch.linalg.solve_triangular, left=False, unitriangular=True)
    halfway = solve(feedback.lower.T, products[:, feedback.order], upper=True)
    weight = solve(feedback.lower, halfway / feedback.costs[feedback.order], upper=False)
    return torch.where(worked & weight.isfinite().all(), weight[:, feedback.order.argsort()], 0)


def no_feedback(columns: int, device: torch.device) -> Feedback:
    """Makes `round_columns` round each weight to the nearest code."""
    order, lower = torch.arange(columns, device=device), torch.eye(columns, device=device)
    return Feedback(order, lower, costs=torch.ones(columns, device=device))


def search_scales(weight: Tensor, costs: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    """For each group, the candidate scale whose rounding errors cost least."""
    groups = weight.view(len(weight), -1, group_size)
    covering = torch.maximum(groups.amax(-1) / (_HIGHEST + 0.5), groups.amin(-1) / (_LOWEST - 0.5))
    candidates = storable(torch.stack([covering * shrink for shrink in _SHRINKS]), dtype).float()
    losses = []
    for scale in candidates:
        exact = groups / scale.unsqueeze(-1)
        misses = exact.round().clamp_(_LOWEST, _HIGHEST).sub_(exact).square_()
        losses.append(misses.mul_(costs.view(-1, group_size)).sum(-1) * scale.square())
    return candidates.gather(0, torch.stack(losses).min(dim=0, keepdim=True).indices)[0]


def round_columns(weights: list[Tensor], scales: list[Tensor], feedbacks: list[Feedback]) -> list[Tensor]:
    """The codes of several weights of one shape. The loop over columns is slow, so they share it."""
    columns = weights[0].shape[1]
    group_size = columns // scales[0].shape[1]
    # From here on, tensors are (weights, columns in order, rows). Errors replace values, panel by panel.
    errors = torch.stack(
        [weight.T[feedback.order] for weight, feedback in zip(weights, feedbacks, strict=True)]
    )
    group_of = torch.stack([feedback.order // group_size for feedback in feedbacks])
    group_scales = torch.stack([scale.T for scale in scales])
    lower = torch.stack([feedback.lower for feedback in feedbacks])
    each = torch.arange(len(weights), device=errors.device).unsqueeze(1)
    codes = torch.empty_like(errors, dtype=torch.int8)
    for end in range(columns, 0, -_PANEL):
        panel = slice(max(0, end - _PANEL), end)
        aims = torch.baddbmm(errors[:, panel], lower[:, end:, panel].mT, errors[:, end:])
        steps = group_scales[each, group_of[:, panel]]
        errors[:, panel] = _round_panel(errors[:, panel], aims, steps, lower[:, panel, panel])
        codes[:, panel] = aims
    return [part[feedback.order.argsort()].T for part, feedback in zip(codes, feedbacks, strict=True)]


def _round_panel(values: Tensor, aims: Tensor, steps: Tensor, lower: Tensor) -> Tensor:
    """Turns `aims` into codes, and returns the errors."""
    errors = torch.zeros_like(aims)
    parts = (values, aims, steps, errors, lower.mT.contiguous())
    columns = zip(*(part.split(1, dim=1) for part in parts), strict=True)
    for value, aim, step, error, shares in reversed(list(columns)):
        aim.baddbmm_(shares, errors).div_(step).round_().clamp_(_LOWEST, _HIGHEST)
        torch.addcmul(value, aim, step, value=-1, out=error)
    return errors
