"""The decoder's operations on Triton kernels, with plain torch for any that the self-check ruled out."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from llama_wizard.architecture.feed_forward import Activation, ExpertsSpec
from llama_wizard.providers.reference.kernels.gpu import attention as paged
from llama_wizard.providers.reference.kernels.gpu import experts as mixture
from llama_wizard.providers.reference.kernels.gpu import inputs, products, recurrent
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.inputs import Deferred
from llama_wizard.providers.reference.kernels.gpu.step import Step
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile, token_range
from llama_wizard.providers.reference.kernels.torch_ops import ElementwiseOps, TorchOps
from llama_wizard.providers.reference.model.operations import Attention, Convolution, DeltaRule, Experts
from llama_wizard.providers.reference.model.weights import Collective, Linear, Norm
from llama_wizard.schemes import Scheme

Rows = Tensor | Deferred
Product = tuple[Scheme, int, int, bool, bool, int]
Mixture = tuple[ExpertsSpec, Product, Product]
# Carries out a collective. The flag says that the rows are no longer the batch's tokens, but only its outputs.
Exchange = Callable[[Tensor, Collective, bool], Tensor]


def communicate(x: Tensor, collective: Collective, has_only_outputs: bool) -> Tensor:
    combined: Tensor = collective(x)
    return combined


def product_of(layer: Linear, has_residual: bool, tokens: int) -> Product:
    """Products with the same key run the same compiled kernel."""
    return layer.scheme, layer.rows, layer.columns, layer.bias is not None, has_residual, token_range(tokens)


def mixture_of(experts: Experts, has_residual: bool, tokens: int) -> Mixture:
    """The same, for a layer's experts."""
    each = mixture.tokens_per_expert(experts.spec, tokens)
    return experts.spec, product_of(experts.up, False, each), product_of(experts.down, has_residual, each)


@dataclass
class Kernels:
    """What passed the self-check."""

    tiles: dict[Product, Tile | None] = field(default_factory=dict)
    mixtures: dict[Mixture, Tile | None] = field(default_factory=dict)
    rowwise: bool = True
    attention: bool = True
    recurrent: bool = True
    sampling: bool = True

    @property
    def in_torch(self) -> list[str]:
        """The operations that plain torch runs in place of a kernel."""
        has_kernel = {
            "matrix products": all(self.tiles.values()),
            "experts": all(self.mixtures.values()),
            "norms and activations": self.rowwise,
            "attention": self.attention,
            "recurrent layers": self.recurrent,
        }
        return [operation for operation, passed in has_kernel.items() if not passed]


class TritonOps:
    """The operations for one step."""

    def __init__(
        self,
        card: Card,
        kernels: Kernels,
        step: Step,
        embedded: dict[str, Tensor],
        plain: TorchOps | None = None,
        exchange: Exchange = communicate,
    ) -> None:
        """`embedded` has each table's rows, on the card. `plain` is for the same batch, if the kernels need it."""
        self._card, self._kernels, self._step, self._embedded = card, kernels, step, embedded
        self._torch_ops, self._elementwise = plain, ElementwiseOps()
        self._exchange, self._has_only_outputs = exchange, False

    @property
    def _plain(self) -> TorchOps:
        assert self._torch_ops is not None
        return self._torch_ops

    def computed(self, x: Rows) -> Tensor:
        return inputs.prepare(x, "fp32").codes if isinstance(x, Deferred) else x

    def _computed_if_any(self, x: Rows | None) -> Tensor | None:
        return None if x is None else self.computed(x)

    def embed(self, table: str, factor: float) -> Rows:
        rows = self._embedded[table].float()
        return rows if factor == 1 else rows * factor

    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows:
        x = self.computed(x)
        if not self._kernels.rowwise:
            return self._elementwise.norm(x, norm, self._computed_if_any(residual))
        result: Rows = inputs.deferred_norm(x.view(-1, len(norm.weight)), norm)
        if x.shape[1] != len(norm.weight):  # each piece, such as a head, is normed as a row of its own
            result = self.computed(result).view(x.shape)
        return result if residual is None else self.computed(result) + self.computed(residual)

    def activate(self, x: Rows, function: Activation, gated: bool) -> Rows:
        if not self._kernels.rowwise:
            return self._elementwise.activate(self.computed(x), function, gated)
        return Deferred(self.computed(x), function, gated=gated)

    def gate(self, x: Rows, gate: Rows, function: Activation) -> Rows:
        return self._elementwise.gate(self.computed(x), self.computed(gate), function)

    def scale(self, x: Rows, factor: float, residual: Rows | None = None, cap: float = 0) -> Rows:
        if cap and residual is None:  # logits, which are too large to copy for each step of the formula
            return (self.computed(x) * (factor / cap)).tanh_().mul_(cap)
        return self._elementwise.scale(self.computed(x), factor, self._computed_if_any(residual), cap)

    def columns(self, x: Rows, first: int, count: int) -> Rows:
        return self._elementwise.columns(self.computed(x), first, count)

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows:
        rows = x if isinstance(x, Deferred) else Deferred(x)
        if not len(rows.source):
            return rows.source.new_empty(0, layer.rows)
        residual = self._computed_if_any(residual)
        tile = self._kernels.tiles[product_of(layer, residual is not None, len(rows.source))]
        if tile is None:
            return self._plain.linear(self.computed(x), layer, residual)
        if "column_order" in layer.arrays:
            rows = Deferred(self.computed(x).index_select(1, layer.arrays["column_order"]))
        format = products.input_format(layer.scheme, tile)
        if self._kernels.rowwise:
            return products.multiply(inputs.prepare(rows, format, layer), layer, tile, residual)
        return products.multiply(inputs.prepare_in_torch(rows.source, format, layer), layer, tile, residual)

    def join(self, left: Rows, right: Rows) -> Rows:
        return torch.cat([self.computed(left), self.computed(right)], dim=1)

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        if not self._kernels.attention:
            return self._plain.attend(self.computed(qkv), attention).contiguous()
        return paged.attend(self.computed(qkv), attention, self._step, self._card.gpu)

    def convolve(self, x: Rows, convolution: Convolution) -> Rows:
        if not self._kernels.recurrent:
            return self._plain.convolve(self.computed(x), convolution).contiguous()
        return recurrent.convolve(self.computed(x), convolution, self._step)

    def delta_rule(self, qkv: Rows, rates: Rows, rule: DeltaRule) -> Rows:
        if not self._kernels.recurrent:
            return self._plain.delta_rule(self.computed(qkv), self.computed(rates), rule)
        return recurrent.delta_rule(self.computed(qkv), self.computed(rates), rule, self._step)

    def experts(self, x: Rows, scores: Rows, experts: Experts, residual: Rows | None = None) -> Rows:
        scores, residual = self.computed(scores), self._computed_if_any(residual)
        if not len(scores):
            return self.computed(x)
        tile = self._kernels.mixtures[mixture_of(experts, residual is not None, len(scores))]
        if tile is None:
            return self._plain.experts(self.computed(x), scores, experts, residual)
        rows = x if isinstance(x, Deferred) else Deferred(x)
        return mixture.mix(rows, scores, experts, self._step.slots, tile, residual)

    def select(self, x: Rows) -> Rows:
        self._has_only_outputs = True
        return self.computed(x).index_select(0, self._step.output_rows)

    def communicate(self, x: Rows, collective: Collective, residual: Rows | None = None) -> Rows:
        result = self._exchange(self.computed(x), collective, self._has_only_outputs)
        return result if residual is None else result + self.computed(residual)
