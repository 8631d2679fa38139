"""Merges a PEFT LoRA adapter into the weights as they are read."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from llama_wizard.checkpoint.adapter import read_adapter_config
from llama_wizard.checkpoint.containers import ADAPTER_CONFIG_FILE, ADAPTER_FILES
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, StoredTensor
from llama_wizard.errors import BadInputError
from llama_wizard.providers.reference.formats.sources import open_files, require_finite

_PEFT_PREFIX = "base_model.model."
_WRONG_BASE = "Check that the adapter was trained on this model."
# How a tensor's name ends: the parameter of its module that it changes, and its part in that.
_ROLES = {
    "lora_A.weight": ("weight", "down"),
    "lora_B.weight": ("weight", "up"),
    "lora_B.bias": ("bias", "offset"),
    "lora_embedding_A": ("weight", "embedding_down"),
    "lora_embedding_B": ("weight", "up"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    "base_layer.weight": ("weight", "whole"),
    "base_layer.bias": ("bias", "whole"),
}


class Adapter:
    """`shapes` has every parameter of the model. `spelling` makes other names for one of them equal."""

    def __init__(self, folder: Path, shapes: dict[str, tuple[int, ...]], spelling: Callable[[str], str]) -> None:
        self._config = read_adapter_config(folder)
        file = next((folder / name for name in ADAPTER_FILES if (folder / name).exists()), folder / ADAPTER_FILES[0])
        self.files = [folder / ADAPTER_CONFIG_FILE, file]
        self._source = open_files([file])
        if not self._source.tensors:
            raise BadInputError(f"{file} holds no tensors.", "Save the adapter again.")
        names = {spelling(name): name for name in shapes}
        changes: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for tensor in self._source.tensors.values():
            name, role = tensor.name.removeprefix(_PEFT_PREFIX), "whole"
            if ending := next((ending for ending in _ROLES if name.endswith(f".{ending}")), None):
                name, role = name.removesuffix(ending) + _ROLES[ending][0], _ROLES[ending][1]
            if spelling(name) not in names or tensor.dtype not in FLOAT_FORMATS:
                raise tensor.refuse("has no place in the model", _WRONG_BASE)
            changes[names[spelling(name)]][role] = tensor
        self.changes = dict(changes)
        for name, parts in self.changes.items():
            self._check(parts, shapes[name])

    def _is_transposed(self, parts: dict[str, StoredTensor], shape: tuple[int, ...]) -> bool:
        # An output head is a plain linear layer even in a model whose others are transposed.
        fits_transposed = parts["up"].shape[:1] == shape[1:]
        return "embedding_down" in parts or (self._config.flag("fan_in_fan_out", False) and fits_transposed)

    def _check(self, parts: dict[str, StoredTensor], shape: tuple[int, ...]) -> None:
        expected = {"whole": shape, "offset": shape}
        if factors := [tensor for role, tensor in parts.items() if role not in expected]:
            down = parts.get("down") or parts.get("embedding_down")
            if down is None or "up" not in parts:
                raise factors[0].refuse(f"has no lora_{'B' if down else 'A'} beside it", "Save the adapter again.")
            if len(shape) != 2 or len(down.shape) != 2 or not down.shape[0]:
                raise down.refuse("has no place in the model", _WRONG_BASE)
            if self._config.flag("use_dora", False) and "magnitude" not in parts:
                raise down.refuse("has no lora_magnitude_vector beside it", "Save the adapter again.")
            rows, columns = shape[::-1] if self._is_transposed(parts, shape) else shape
            expected |= dict.fromkeys(("down", "embedding_down"), (down.shape[0], columns))
            expected |= {"up": (rows, down.shape[0]), "magnitude": (rows,)}
        for role, tensor in parts.items():
            if tensor.shape != expected[role]:
                fault = f"has shape {list(tensor.shape)}, but the model implies {list(expected[role])}"
                raise tensor.refuse(fault, _WRONG_BASE)

    def _strength(self, down: StoredTensor) -> float:
        module = down.name.removeprefix(_PEFT_PREFIX).rpartition(".lora_")[0]
        alphas = self._config.section("alpha_pattern")
        try:
            pattern = next((key for key in alphas.written if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error as error:
            raise self._config.refuse("alpha_pattern", "regular expressions there") from error
        alpha = alphas.number(pattern) if pattern else self._config.number("lora_alpha", 8)
        return alpha / (math.sqrt(down.shape[0]) if self._config.flag("use_rslora", False) else down.shape[0])

    def merge(self, name: str, values: Tensor) -> Tensor:
        """The result is float32, unless the adapter leaves this parameter alone."""
        if name not in self.changes:
            return values
        stored = self.changes[name]
        parts = {role: require_finite(self._source.read(each), each).float() for role, each in stored.items()}
        merged = parts.get("whole", values).float()
        if "offset" in parts:
            return merged + parts["offset"] * self._strength(self.changes[f"{name[:-4]}weight"]["down"])
        if "up" not in parts:
            return merged
        down, transposed = "down" if "down" in parts else "embedding_down", self._is_transposed(stored, merged.shape)
        merged = (merged.t() if transposed else merged).addmm(
            parts["up"], parts[down], alpha=self._strength(stored[down])
        )
        if "magnitude" in parts:  # DoRA
            merged *= (parts["magnitude"] / merged.norm(dim=1).clamp(min=1e-30))[:, None]
        return merged.t().contiguous() if transposed else merged
