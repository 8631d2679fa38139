"""The decoder's operations on Triton kernels, with plain torch for any that the self-check ruled out."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from llama_wizard.providers.reference.kernels.gpu import attention as paged
from llama_wizard.providers.reference.kernels.gpu import inputs, products
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.inputs import Deferred
from llama_wizard.providers.reference.kernels.gpu.step import Step
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile, token_range
from llama_wizard.providers.reference.kernels.interface import Model
from llama_wizard.providers.reference.kernels.torch_backend import TorchOps
from llama_wizard.providers.reference.model.decoder import Attention, Exchange, Linear, Norm
from llama_wizard.schemes import Scheme

Rows = Tensor | Deferred
Product = tuple[Scheme, int, int, bool, bool, int]


def product_of(layer: Linear, has_residual: bool, tokens: int) -> Product:
    """Products with the same key run the same compiled kernel."""
    return layer.scheme, layer.rows, layer.columns, layer.bias is not None, has_residual, token_range(tokens)


@dataclass
class Kernels:
    """What passed the self-check."""

    tiles: dict[Product, Tile | None] = field(default_factory=dict)
    rowwise: bool = True
    attention: bool = True
    sampling: bool = True

    @property
    def needs_torch(self) -> bool:
        return not (self.rowwise and self.attention and all(self.tiles.values()))


class TritonOps:
    def __init__(self, model: Model, card: Card, kernels: Kernels, step: Step, plain: TorchOps | None = None) -> None:
        """`plain` is for the same batch, and is given if the kernels need it."""
        self._model, self._spec, self._card, self._kernels, self._step = model, model.spec, card, kernels, step
        self._torch_ops = plain

    @property
    def _plain(self) -> TorchOps:
        assert self._torch_ops is not None
        return self._torch_ops

    def computed(self, x: Rows) -> Tensor:
        return inputs.prepare(x, "fp32", self._spec).codes if isinstance(x, Deferred) else x

    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        x = self.computed(x)
        result = Deferred(x, self._spec.norm, norm) if self._kernels.rowwise else self._plain.norm(x, norm)
        return result if residual is None else self.computed(result) + self.computed(residual)

    def activate(self, x: Rows) -> Rows:
        if not self._kernels.rowwise:
            return self._plain.activate(self.computed(x))
        return Deferred(self.computed(x), self._spec.activation, gated=self._spec.gated)

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows:
        rows = x if isinstance(x, Deferred) else Deferred(x)
        if not len(rows.source):
            return rows.source.new_empty(0, layer.rows)
        residual = None if residual is None else self.computed(residual)
        tile = self._kernels.tiles[product_of(layer, residual is not None, len(rows.source))]
        if tile is None:
            return self._plain.linear(self.computed(x), layer, residual)
        if "column_order" in layer.arrays:
            rows = Deferred(self.computed(x).index_select(1, layer.arrays["column_order"]))
        format = products.input_format(layer.scheme, tile)
        if self._kernels.rowwise:
            return products.multiply(inputs.prepare(rows, format, self._spec, layer), layer, tile, residual)
        return products.multiply(inputs.prepare_in_torch(rows.source, format, layer), layer, tile, residual)

    def join(self, left: Rows, right: Rows) -> Rows:
        return torch.cat([self.computed(left), self.computed(right)], dim=1)

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        if not self._kernels.attention:
            return self._plain.attend(self.computed(qkv), attention).contiguous()
        splits = paged.splits_for(self._spec, self._step, self._card.processors)
        return paged.attend(self.computed(qkv), attention, self._model, self._step, self._card.gpu, splits)

    def select(self, x: Rows) -> Rows:
        return self.computed(x).index_select(0, self._step.output_rows)

    def exchange(self, x: Rows, exchange: Exchange, residual: Rows | None = None) -> Rows:
        result = exchange(self.computed(x))
        return result if residual is None else result + self.computed(residual)
