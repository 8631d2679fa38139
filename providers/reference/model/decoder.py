"""The transformer, written once for every architecture and every back end."""

import functools
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from llama_wizard.architecture import ModelSpec
from llama_wizard.schemes import Scheme

Rows = TypeVar("Rows")  # a back end's handle on one float32 row for each token


class Exchange(Protocol):
    """Combines the rows of all the ranks of a split model. It may overwrite those that it is given."""

    @property
    def width(self) -> int:
        """Of the result."""

    def __call__(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Linear:
    scheme: Scheme
    rows: int
    columns: int
    arrays: dict[str, Tensor]  # as the back end packed them
    bias: Tensor | None
    # These two matter only where activations are held in FP8.
    input_scale: float | None = None  # calibrated, in place of a scale for each token
    input_ceiling: float | None = None  # caps the maximum from which a token's scale is found
    # In a split model, what the ranks do with the product's input, and with its result.
    before: Exchange | None = None
    after: Exchange | None = None


Fused = Linear | tuple[Linear, ...]  # several, side by side, when their rows can't share one matrix


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Attention:
    index: int  # the layer in the cache
    cos: Tensor  # [position, rotated dimensions / 2]
    sin: Tensor
    scale: float  # on the scores
    window: int | None = None  # how many tokens each one sees, itself included
    query_norm: Norm | None = None  # RMS over a head, before rotation
    key_norm: Norm | None = None
    key_scales: Tensor | None = None  # float32 [kv_heads]: an FP8 cache holds keys divided by these
    value_scales: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Fused
    attention: Attention
    attention_output: Linear
    mlp_norm: Norm
    up: Fused
    down: Linear
    # On each branch's result, before it joins the residual stream.
    attention_result_norm: Norm | None = None
    mlp_result_norm: Norm | None = None


@dataclass(frozen=True)
class Weights:
    embedding: Tensor  # mapped from the checkpoint, so only the rows in use take memory
    layers: list[Layer]
    final_norm: Norm
    head: Linear

    @property
    def is_split(self) -> bool:
        return self.head.after is not None


class Ops(Protocol[Rows]):
    def norm(self, x: Rows, norm: Norm, residual: Rows | None = None) -> Rows: ...

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows: ...

    def join(self, left: Rows, right: Rows) -> Rows:
        """Each row of `left`, followed by that of `right`."""

    def activate(self, x: Rows) -> Rows: ...

    def attend(self, qkv: Rows, attention: Attention) -> Rows:
        """Rotates q and k, adds k and v to the cache, and attends causally."""

    def select(self, x: Rows) -> Rows:
        """Keeps the rows whose logits are wanted."""

    def exchange(self, x: Rows, exchange: Exchange, residual: Rows | None = None) -> Rows: ...


def _multiply(ops: Ops[Rows], x: Rows, layer: Linear, residual: Rows | None = None) -> Rows:
    x = ops.exchange(x, layer.before) if layer.before else x
    return ops.exchange(ops.linear(x, layer), layer.after, residual) if layer.after else ops.linear(x, layer, residual)


def _project(ops: Ops[Rows], x: Rows, fused: Fused) -> Rows:
    parts = fused if isinstance(fused, tuple) else (fused,)
    return functools.reduce(ops.join, [ops.linear(x, part) for part in parts])


def _add_branch(ops: Ops[Rows], x: Rows, layer: Linear, norm: Norm | None, residual: Rows) -> Rows:
    return ops.norm(_multiply(ops, x, layer), norm, residual) if norm else _multiply(ops, x, layer, residual)


def decode_layer(ops: Ops[Rows], spec: ModelSpec, layer: Layer, x: Rows, is_last: bool = False) -> Rows:
    attended = ops.attend(_project(ops, ops.norm(x, layer.attention_norm), layer.qkv), layer.attention)
    if is_last:  # the cache is complete, so the other rows have done their work
        x, attended = ops.select(x), ops.select(attended)
    mixed = _add_branch(ops, attended, layer.attention_output, layer.attention_result_norm, x)
    hidden = _project(ops, ops.norm(x if spec.parallel_residual else mixed, layer.mlp_norm), layer.up)
    return _add_branch(ops, ops.activate(hidden), layer.down, layer.mlp_result_norm, mixed)


def decode(ops: Ops[Rows], spec: ModelSpec, weights: Weights, x: Rows) -> Rows:
    """From embeddings, already multiplied by `spec.embedding_scale`, to logits."""
    for index, layer in enumerate(weights.layers):
        x = decode_layer(ops, spec, layer, x, is_last=index == spec.layers - 1)
    return _multiply(ops, ops.norm(x, weights.final_norm), weights.head)
