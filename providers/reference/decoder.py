"""The transformer, written once for every architecture and every back end."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from llama_wizard.architecture import ModelSpec
from llama_wizard.schemes import Scheme

Rows = TypeVar("Rows")  # a back end's handle on one float32 row for each token


@dataclass(frozen=True)
class Linear:
    scheme: Scheme
    rows: int
    columns: int
    arrays: dict[str, Tensor]  # as the back end packed them
    bias: Tensor | None


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention_output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: Tensor  # mapped from the checkpoint, so only the rows in use take memory
    layers: list[Layer]
    final_norm: Norm
    head: Linear


class Ops(Protocol[Rows]):
    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(self, x: Rows, layer: Linear, residual: Rows | None = None) -> Rows: ...

    def activate(self, x: Rows) -> Rows: ...

    def attend(self, qkv: Rows, layer: int) -> Rows:
        """Rotates q and k, adds k and v to the cache, and attends causally."""

    def select(self, x: Rows) -> Rows:
        """Keeps the rows whose logits are wanted."""


def decode(ops: Ops[Rows], spec: ModelSpec, weights: Weights, x: Rows) -> Rows:
    """From embeddings to logits."""
    for index, layer in enumerate(weights.layers):
        attended = ops.attend(ops.linear(ops.norm(x, layer.attention_norm), layer.qkv), index)
        if index == spec.layers - 1:  # the cache is complete, so the other rows have done their work
            x, attended = ops.select(x), ops.select(attended)
        mixed = ops.linear(attended, layer.attention_output, residual=x)
        hidden = ops.linear(ops.norm(x if spec.parallel_residual else mixed, layer.mlp_norm), layer.up)
        x = ops.linear(ops.activate(hidden), layer.down, residual=mixed)
    return ops.linear(ops.norm(x, weights.final_norm), weights.head)
