"""One of our linear layers, as a torch module."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from llama_wizard.providers.reference.decoder import Linear


class QuantizedLinear(torch.nn.Module):
    def __init__(
        self, layer: Linear, multiply: Callable[[Tensor, Linear], Tensor], like: Tensor, is_head: bool
    ) -> None:
        """`like` has the type and device of the model's other parameters."""
        super().__init__()
        self.in_features, self.out_features = layer.columns, layer.rows
        self.bias = None if layer.bias is None else layer.bias.to(like.dtype)
        self._layer, self._multiply, self._like, self._is_head = layer, multiply, like, is_head

    def forward(self, x: Tensor) -> Tensor:
        result = self._multiply(x.reshape(-1, self.in_features).float(), self._layer)
        return result.to(torch.float32 if self._is_head else x.dtype).view(*x.shape[:-1], self.out_features)

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that reach past a layer for its matrix."""
        columns = self._multiply(torch.eye(self.in_features, device=self._like.device), self._layer)
        return (columns if self._layer.bias is None else columns - self._layer.bias).t().to(self._like.dtype)
