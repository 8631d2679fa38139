"""The decoder's operations in plain torch. They define what every other back end must compute."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from llama_wizard.architecture.feed_forward import Activation, ExpertsSpec
from llama_wizard.footprint import EXPERT_ROW_MULTIPLE
from llama_wizard.memory import round_up
from llama_wizard.providers.reference.kernels import torch_attention, torch_recurrent
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.operations import Attention, Convolution, DeltaRule, Experts
from llama_wizard.providers.reference.model.weights import Collective, Linear, Norm, Weights

Multiply = Callable[[Tensor, Linear, bool], Tensor]  # the last argument says whether it is the head

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


def _plus(x: Tensor, residual: Tensor | None) -> Tensor:
    return x if residual is None else x + residual


def _gated(gate: Tensor, up: Tensor, spec: ExpertsSpec) -> Tensor:
    if spec.activation != "clamped_swiglu":
        return ACTIVATIONS[spec.activation](gate) * up
    gate = gate.clamp(max=spec.limit)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-spec.limit, spec.limit) + 1)


def route(scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights."""
    spec = experts.spec
    weights = scores.sigmoid() if spec.scoring == "sigmoid" else scores.softmax(1)
    chosen = (scores if experts.choice_bias is None else weights + experts.choice_bias).topk(spec.active).indices
    weights = weights.gather(1, chosen)
    if spec.normalizes:
        weights = weights / (weights.sum(1, keepdim=True) + spec.sum_epsilon)
    return chosen, weights * spec.routed_scale * (1 if experts.scales is None else experts.scales[chosen])


def _one_expert(stack: Linear, expert: int, count: int) -> Linear:
    size = stack.rows // count
    rows = slice(expert * size, (expert + 1) * size)
    arrays = {name: array[rows] for name, array in stack.arrays.items()}
    return replace(stack, rows=size, arrays=arrays, bias=None if stack.bias is None else stack.bias[rows])


class ElementwiseOps:
    """The operations that need to know nothing of the model or the batch."""

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        pieces = x.unflatten(1, (-1, len(norm.weight)))
        if norm.centred:
            normed = functional.layer_norm(pieces, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)
        else:
            normed = torch_attention.rms_norm(pieces, norm.weight, norm.epsilon)
        return _plus(normed.flatten(1), residual)

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[function](x)
        gate, up = x.chunk(2, dim=1)
        return self.gate(up, gate, function)

    def gate(self, x: Tensor, gate: Tensor, function: Activation) -> Tensor:
        return x * ACTIVATIONS[function](gate)

    def scale(self, x: Tensor, factor: float, residual: Tensor | None = None, cap: float = 0) -> Tensor:
        return _plus(torch.tanh(x * (factor / cap)) * cap if cap else x * factor, residual)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], dim=1)

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x[:, first : first + count].contiguous()

    def communicate(self, x: Tensor, collective: Collective, residual: Tensor | None = None) -> Tensor:
        return _plus(collective(x), residual)


class TorchOps(ElementwiseOps):
    """The operations for one batch."""

    def __init__(self, device: str, multiply: Multiply, weights: Weights, batch: Batch) -> None:
        self._device, self._multiply, self._weights, self._batch = device, multiply, weights, batch
        self._places = torch_attention.Places(batch, device)

    def embed(self, table: str, factor: float) -> Tensor:
        rows = torch.as_tensor(self._weights.tables[table][self._batch.tokens])
        return rows.to(self._device, torch.float32) * factor

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        return _plus(self._multiply(x, layer, layer is self._weights.head), residual)

    def select(self, x: Tensor) -> Tensor:
        return x[torch.tensor(self._batch.output_rows, dtype=torch.long, device=self._device)]

    def split_heads(self, qkv: Tensor, attention: Attention) -> list[Tensor]:
        return torch_attention.split_heads(qkv, attention, self._places.positions)

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        return torch_attention.attend(self.split_heads(qkv, attention), attention, self._batch, self._places)

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        return ACTIVATIONS[convolution.activation](torch_recurrent.convolve(x, convolution, self._batch))

    def delta_rule(self, qkv: Tensor, rates: Tensor, rule: DeltaRule) -> Tensor:
        return torch_recurrent.delta_rule(qkv, rates, rule, self._batch)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        spec, (chosen, weights) = experts.spec, route(scores, experts)
        padded, result = round_up(spec.width, EXPERT_ROW_MULTIPLE), torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            both = self._multiply(x[rows], _one_expert(experts.up, expert, spec.count), False)
            inner = _gated(both[:, : spec.width], both[:, padded : padded + spec.width], spec)
            own = self._multiply(inner, _one_expert(experts.down, expert, spec.count), False)
            result[rows] += own[:, : x.shape[1]] * weights[rows, places, None]
        return _plus(result, residual)
