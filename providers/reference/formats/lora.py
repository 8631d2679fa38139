"""Merges a PEFT adapter into the weights as they are read."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from llama_wizard.architecture import ModelSpec
from llama_wizard.checkpoint.adapter import adapter_file, initialization, lora_scale, trained_tokens
from llama_wizard.checkpoint.stored import StoredTensor
from llama_wizard.inventory.adapter_parts import Change, Part
from llama_wizard.inventory.overlay import Overlay
from llama_wizard.providers.reference.formats.sources import TORCH_TYPES, Source, open_files, require_finite


def _resized(table: Tensor, rows: int) -> Tensor:
    """New rows are the mean of the old ones, which is where transformers starts them."""
    if rows <= len(table):
        return table[:rows]
    mean = table.mean(dim=0, keepdim=True, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), *table.shape[1:])])


class OverlaidSource:
    """The model's tensors in the shapes that its adapter gives them, before the adapter's values are merged."""

    def __init__(self, source: Source, overlay: Overlay) -> None:
        self._source = source
        self._overlay = overlay
        self.tensors = overlay.tensors

    def read(self, tensor: StoredTensor) -> Tensor:
        if tensor.name in self._overlay.new_biases:
            return torch.zeros(tensor.shape, dtype=TORCH_TYPES[tensor.dtype])
        if origin := self._overlay.origins.get(tensor.name):
            return _resized(self._source.read(origin), tensor.shape[0])
        return self._source.read(tensor)

    def map(self, tensor: StoredTensor) -> Tensor:
        return self.read(tensor) if tensor.name in self._overlay.adapted else self._source.map(tensor)


class Adapter:
    """The values of an adapter. Its `overlay` says where in the model each belongs."""

    def __init__(self, folder: Path, spec: ModelSpec, tensors: dict[str, StoredTensor]) -> None:
        self._source = open_files([adapter_file(folder)])
        self.overlay = Overlay(folder, self._source.tensors, spec, tensors)
        # Every expert of a layer takes its share from the same four factors.
        self._read_shared = functools.lru_cache(4)(self._read_whole)

    def _read_whole(self, tensor: StoredTensor) -> Tensor:
        return require_finite(self._source.read(tensor), tensor).float()

    def _read(self, part: Part) -> Tensor:
        return self._read_whole(part.tensor)

    def _read_factors(self, a: Part, b: Part) -> tuple[Tensor, Tensor]:
        if not (a.cut and b.cut):
            return self._read(a), self._read(b)
        # The rows of A run expert by expert, but the columns of B run rank by rank.
        all_a = self._read_shared(a.cut.whole).unflatten(0, (a.cut.count, -1))
        all_b = self._read_shared(b.cut.whole).unflatten(1, (-1, b.cut.count)).permute(2, 0, 1)
        return all_a[a.cut.expert], all_b[b.cut.expert, b.cut.outputs]

    def _scale(self, factor: Part) -> float:
        return lora_scale(self.overlay.config, factor.module, rank=factor.tensor.shape[-2])

    def _residual(self, weight: Tensor, factor: Part) -> Tensor:
        """What PiSSA and OLoRA leave of a weight, once they have moved a part of it into the adapter."""
        method, rank = initialization(self.overlay.config), factor.tensor.shape[0]
        if factor.cut and method in ("pissa", "olora"):
            raise self.overlay.config.refuse("init_lora_weights", "a plain LoRA for a mixture's experts")
        if method == "pissa":
            left, singular, right = torch.linalg.svd(weight, full_matrices=False)
            return weight.addmm(left[:, :rank] * singular[:rank], right[:rank], alpha=-1)
        if method == "olora":
            left, right = torch.linalg.qr(weight)
            return weight.addmm(left[:, :rank], right[:rank], alpha=-self._scale(factor))
        return weight

    def _with_factors(self, weight: Tensor, change: Change) -> Tensor:
        """`weight` is [outputs, inputs], or a stack of such matrices."""
        if "ia3" in change:
            return weight * self._read(change["ia3"])
        if "A" in change:
            weight = self._residual(weight, change["A"])
        factor = change.get("A") or change["embedding_A"]
        a, b = self._read_factors(factor, change["B"])
        add_product = torch.addmm if weight.dim() == 2 else torch.baddbmm
        weight = add_product(weight, b, a, alpha=self._scale(factor))
        if "magnitude" in change:
            weight *= (self._read(change["magnitude"]) / weight.norm(dim=1).clamp(min=1e-30))[:, None]
        return weight

    def merge(self, name: str, values: Tensor) -> Tensor:
        """The result is float32, unless the adapter leaves this parameter alone."""
        if not (change := self.overlay.changes.get(name)):
            return values
        whole = change.get("copy") or change.get("base")
        merged = self._read(whole) if whole else values.float()
        if rows := change.get("tokens"):
            tokens = torch.tensor(trained_tokens(self.overlay.config, rows.module))
            merged = merged.index_copy(0, tokens, self._read(rows))
        if "B_bias" in change:
            factor = self.overlay.changes[f"{name.removesuffix('bias')}weight"]["A"]
            return merged + self._read(change["B_bias"]) * self._scale(factor)
        if "B" not in change and "ia3" not in change:
            return merged
        if merged.dim() == 1:
            return self._with_factors(merged[:, None], change)[:, 0]
        if self.overlay.is_transposed(name, merged.shape):
            return self._with_factors(merged.mT, change).mT.contiguous()
        return self._with_factors(merged, change)
