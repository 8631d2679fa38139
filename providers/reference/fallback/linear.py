"""One of our linear layers, as a torch module."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from llama_wizard.providers.reference.model.weights import Linear


class QuantizedLinear(torch.nn.Module):
    """Stands in for a torch.nn.Linear, and multiplies with our kernels."""

    def __init__(
        self, layer: Linear, bias: Tensor | None, multiply: Callable[..., Tensor], like: Tensor, is_head: bool
    ) -> None:
        """`like` has the type and device of the model's other parameters."""
        super().__init__()
        self.in_features, self.out_features = layer.columns, layer.rows
        self.bias = None if bias is None else bias.detach().to(like.device, like.dtype, copy=True)
        self._layer, self._multiply, self._like, self._is_head = layer, multiply, like, is_head

    def forward(self, x: Tensor) -> Tensor:
        if "weight" in vars(self) and not self._is_head:  # the model may have changed it, as RWKV does
            return torch.nn.functional.linear(x, self.weight, self.bias)
        result = self._multiply(x.reshape(-1, self.in_features).float(), self._layer, self._is_head)
        if self.bias is not None:
            result += self.bias
        return result.to(torch.float32 if self._is_head else x.dtype).view(*x.shape[:-1], self.out_features)

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that reach past a layer for its matrix."""
        identity = torch.eye(self.in_features, device=self._like.device)
        return self._multiply(identity, self._layer, self._is_head).t().to(self._like.dtype)
