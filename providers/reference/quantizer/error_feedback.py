"""Rounds a matrix column by column, and lets the columns still to come make up for each one's error.

This is GPTQ (Frantar and others, 2022). It keeps the scales and zero points that plain rounding chose, so
columns can be taken in any order and the result is an ordinary matrix.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llama_wizard.providers.reference.model.matrix import Matrix, encode

_BLOCK_COLUMNS = 128
# Added to the diagonal, as a share of a typical entry. It stops a short text from being fitted too closely.
_DAMPING = 0.1
_ATTEMPTS = 6


@dataclass(frozen=True)
class Feedback:
    """How errors are passed on. Matrices that share their input share this."""

    order: Tensor  # the columns, from the one with the largest inputs to the one with the smallest
    shares: Tensor  # [i, j]: how much of the i-th column's error the j-th takes on, in that order


def _damping(moments: Tensor) -> float:
    # The median, because a few inputs of a language model are thousands of times larger than the rest.
    return _DAMPING * float(moments.diagonal().median()) or 1.0


def column_importance(moments: Tensor) -> Tensor:
    """A weight's error changes the output in proportion to its input, so its square counts by that input's moment."""
    return 1 + moments.diagonal() / _damping(moments)


def plan_feedback(moments: Tensor) -> Feedback:
    """`moments` is the sum of x.T @ x over the matrix's inputs."""
    rising = moments.diagonal().argsort()
    ordered = moments[rising[:, None], rising]
    damping = _damping(moments)
    for _ in range(_ATTEMPTS):
        ordered.diagonal().mul_(1.001).add_(damping)
        factor, failed = torch.linalg.cholesky_ex(ordered)
        if not failed:
            return Feedback(rising.flip(0), factor.div_(factor.diagonal().clone()).flip(0, 1))
        damping *= 10
    return Feedback(rising.flip(0), torch.eye(len(moments), device=moments.device))


def round_with_feedback(weight: Tensor, plain: Matrix, feedback: Feedback) -> Matrix:
    """`plain` is `weight` in an integer format. The result has other codes, which change its outputs less."""
    assert plain.scales is not None
    order, shares = feedback.order, feedback.shares
    columns, device = weight.shape[1], shares.device
    groups = (order // plain.scheme.columns_per_scale(columns)).tolist()
    # Transposed, so that each column is contiguous.
    exact = weight.to(device).t()[order].float()
    scales = plain.scales.to(device).t().float().contiguous()
    zeros = torch.zeros_like(scales) if plain.zeros is None else plain.zeros.to(device).t().float().contiguous()
    errors, codes = torch.empty_like(exact), torch.empty_like(exact, dtype=torch.int8)
    for start in range(0, columns, _BLOCK_COLUMNS):
        end = min(start + _BLOCK_COLUMNS, columns)
        targets = exact[start:end].addmm(shares[:start, start:end].t(), errors[:start])
        for column in range(start, end):
            scale, zero = scales[groups[column]], zeros[groups[column]]
            target = targets[column - start].addmv(errors[start:column].t(), shares[start:column, column])
            codes[column] = encode(target / scale + zero, plain.scheme.format)
            errors[column] = exact[column] - (codes[column] - zero) * scale
    return replace(plain, codes=codes[order.argsort()].t().contiguous().cpu())
