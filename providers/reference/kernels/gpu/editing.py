"""Makes a whole batch's `Edits` on the card, in a few launches for each kind. Nothing here waits for the card."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from llama_wizard.providers.reference.model.edits import Amounts, Edits, Tokens


def edit(logits: Tensor, edits: dict[int, Edits], upload: Callable[[Tensor], Tensor]) -> None:
    """Changes the rows that `edits` names, in place. A row that had NaN or infinity gets NaN, masked or not."""
    flat, size = logits.view(-1), logits.shape[1]

    def joined(arrays: list[npt.NDArray[Any]]) -> Tensor:
        return upload(torch.from_numpy(np.concatenate(arrays)))

    def places(tokens: dict[int, Tokens]) -> Tensor:
        return joined([each + row * size for row, each in tokens.items()])

    def add(amounts: dict[int, Amounts]) -> None:
        if amounts:
            at = places({row: tokens for row, (tokens, _) in amounts.items()})
            flat.index_add_(0, at, joined([values for _, values in amounts.values()]))

    if masks := {row: each.allowed for row, each in edits.items() if each.allowed is not None}:
        rows, allowed = upload(torch.tensor([*masks])), joined([*masks.values()]).view(len(masks), size)
        logits.index_add_(0, rows, torch.where(allowed, 0.0, -math.inf))
    add({row: each.biases for row, each in edits.items() if each.biases})
    if seen := {row: each.seen for row, each in edits.items() if each.seen is not None}:
        at = places(seen)
        factors = joined([np.full(len(tokens), edits[row].repetition, np.float32) for row, tokens in seen.items()])
        values = flat.index_select(0, at)
        flat.index_copy_(0, at, torch.where(values > 0, values / factors, values * factors))
    add({row: each.penalties for row, each in edits.items() if each.penalties})
    if forbidden := {row: each.forbidden for row, each in edits.items() if each.forbidden is not None}:
        at = places(forbidden)
        flat.index_add_(0, at, flat.new_full(at.shape, -math.inf))
