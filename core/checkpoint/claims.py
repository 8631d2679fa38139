"""Strictness: each tensor is claimed once, with its type and shape checked, and none may be left over."""

import math
import re
from collections.abc import Collection
from pathlib import Path

from llama_wizard.checkpoint.stored import FETCH_AGAIN, FLOAT_FORMATS, StoredTensor
from llama_wizard.errors import BadInputError

CHECK_CONFIG = "Check that the config belongs to these weights."

# Older checkpoints store these, though they follow from the config. AutoRound leaves q_max behind.
_HARMLESS = re.compile(r"(\.inv_freq|\.(attention|attn)\.(masked_)?bias|\.q_max)$")
# Heads that only training uses: PPO's estimate of the reward, and predictions of tokens further ahead.
_TRAINING_HEADS = ("v_head.", "value_head.", "mtp.", "medusa_head.")


class Claims:
    """The tensors of a checkpoint that have not yet been given a place in the model."""

    def __init__(self, tensors: dict[str, StoredTensor]) -> None:
        self.unclaimed = dict(tensors)
        files = {tensor.file for tensor in tensors.values()}
        self.place = min(files) if len(files) == 1 else min(files).parent

    def __contains__(self, name: str) -> bool:
        return name in self.unclaimed

    def take(
        self, name: str, shape: tuple[int, ...] | None = None, dtypes: Collection[str] = FLOAT_FORMATS
    ) -> StoredTensor:
        tensor = self.unclaimed.pop(name, None)
        if tensor is None:
            raise BadInputError(f"The checkpoint in {self.place} has no tensor {name}.", FETCH_AGAIN)
        if tensor.dtype not in dtypes:
            raise tensor.refuse(f"is {tensor.dtype}, where llama-wizard reads {', '.join(dtypes)}", CHECK_CONFIG)
        if shape is not None and tensor.shape != shape:
            raise tensor.refuse(f"has shape {list(tensor.shape)}, but the config implies {list(shape)}", CHECK_CONFIG)
        return tensor

    def take_if_there(
        self, name: str, shape: tuple[int, ...] | None = None, dtypes: Collection[str] = FLOAT_FORMATS
    ) -> StoredTensor | None:
        return self.take(name, shape, dtypes) if name in self else None

    def take_scale(self, spellings: list[str], count: int = 1) -> StoredTensor | None:
        """The first of the spellings that is stored. It must hold one number, or `count` of them."""
        tensor = self.take_if_there(next((name for name in spellings if name in self), spellings[0]))
        if tensor and math.prod(tensor.shape) not in (1, count):
            expected = "one scale" if count == 1 else f"1 or {count} scales"
            raise tensor.refuse(f"has shape {list(tensor.shape)}, but should hold {expected}", CHECK_CONFIG)
        return tensor

    def require_none_left(self, unused_prefixes: tuple[str, ...] = ()) -> None:
        for name, tensor in self.unclaimed.items():
            if not is_harmless(name) and not name.startswith(unused_prefixes):
                raise leftover_error(tensor.file, name)


def is_harmless(name: str) -> bool:
    """Whether a tensor takes no part in an answer, and so may be ignored."""
    return bool(_HARMLESS.search(name)) or name.startswith(_TRAINING_HEADS)


def leftover_error(file: Path, name: str) -> BadInputError:
    return BadInputError(
        f"{file} holds {name}, which the model in the config has no place for.",
        f"Ignoring it could give wrong answers. {CHECK_CONFIG}",
    )
