"""Plain torch on any device: the reference for the C kernels, and the GPU path."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from llama_wizard.architecture import Activation
from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.interface import Model
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.decoder import Attention, Exchange, Linear, Norm, decode
from llama_wizard.providers.reference.model.forward import Forward, Logits
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import Matrix, decode_fp8, encode_fp8
from llama_wizard.schemes import Scheme

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}


class TorchBackend:
    """Only the layers' products run in `compute_dtype`: GPT-NeoX breaks if more is rounded to bf16."""

    layout = None

    def __init__(
        self, device: torch.device, compute_dtype: torch.dtype = torch.float32, fp8_cores: bool = False
    ) -> None:
        self.device = device
        self.compute_dtype = compute_dtype
        self.fp8_cores = fp8_cores

    def uses_fp8_cores(self, scheme: Scheme) -> bool:
        return self.fp8_cores and torch_linear.suits_fp8_cores(scheme)

    def kernel_name(self, scheme: Scheme) -> str:
        if self.uses_fp8_cores(scheme):
            return "torch-scaled-mm"
        return "torch-weight-only" if scheme.is_quantized else "torch"

    def pack(self, matrix: Matrix) -> dict[str, Tensor]:
        arrays = torch_linear.pack(matrix, self.uses_fp8_cores(matrix.scheme))
        return {name: array.to(self.device) for name, array in arrays.items()}

    def multiply(self, x: Tensor, layer: Linear, is_head: bool = False) -> Tensor:
        if not len(x):
            return x.new_empty(0, layer.rows)
        if self.uses_fp8_cores(layer.scheme):
            result = torch_linear.scaled_mm(x, layer)
        else:
            # Pythia's logits are near 800, where 16 bits can't tell the likely tokens apart.
            result = torch_linear.weight_only(x, layer, torch.float32 if is_head else self.compute_dtype)
        return result if layer.bias is None else result + layer.bias

    def compile(self, model: Model, limits: Limits) -> Forward:
        @torch.inference_mode()
        def forward(batch: Batch) -> Logits:
            embedded = model.weights.embedding[torch.tensor(batch.tokens)].to(self.device, torch.float32)
            embedded *= model.spec.embedding_scale
            return decode(TorchOps(self, model, batch), model.spec, model.weights, embedded).cpu().numpy()

        return forward


class TorchOps:
    def __init__(self, backend: TorchBackend, model: Model, batch: Batch) -> None:
        def indices(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=backend.device)

        self.backend, self.model, self.batch = backend, model, batch
        self.positions, self.output_rows = indices(batch.positions), indices(batch.output_rows)
        slots = indices(batch.slots)
        self.blocks, self.offsets = slots // BLOCK_TOKENS, slots % BLOCK_TOKENS
        self.tables = [indices(span.blocks) for span in batch.spans]

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        spec = self.model.spec
        if spec.norm == "layer":
            result = functional.layer_norm(x, (spec.hidden_size,), norm.weight, norm.bias, spec.norm_epsilon)
        else:
            result = self._rms(x, norm)
        return result if residual is None else result + residual

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        result = self.backend.multiply(x, layer, is_head=layer is self.model.weights.head)
        return result if residual is None else result + residual

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], dim=1)

    def activate(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.model.spec.activation]
        if not self.model.spec.gated:
            return activation(x)
        gate, up = x.chunk(2, dim=1)
        return activation(gate) * up

    def select(self, x: Tensor) -> Tensor:
        return x[self.output_rows]

    def exchange(self, x: Tensor, exchange: Exchange, residual: Tensor | None = None) -> Tensor:
        return exchange(x) if residual is None else exchange(x) + residual

    def split_heads(self, qkv: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
        """Queries and keys, normed and rotated, and values: each [token, head, head_dim]."""
        spec = self.model.spec
        heads = qkv.reshape(len(qkv), -1, spec.head_dim)
        queries, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if attention.query_norm and attention.key_norm:
            queries, keys = self._rms(queries, attention.query_norm), self._rms(keys, attention.key_norm)
        return self._rotate(queries, attention), self._rotate(keys, attention), values

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        cache = self.model.cache
        queries, keys, values = self.split_heads(qkv, attention)
        cached_keys, cached_values = (
            cache.keys[attention.index].transpose(2, 3),
            cache.values[attention.index, ..., : self.model.spec.head_dim],
        )
        cached_keys[self.blocks, :, self.offsets] = self._encode(keys, attention.key_scales)
        cached_values[self.blocks, :, self.offsets] = self._encode(values, attention.value_scales)

        results = []
        for span, table, first in zip(self.batch.spans, self.tables, self.batch.starts, strict=False):
            rows, length = slice(first, first + len(span.tokens)), span.start + len(span.tokens)
            ages = self.positions[rows, None] - torch.arange(length, device=qkv.device)
            result = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1)[None],
                self._gather(cached_keys, table, length, attention.key_scales),
                self._gather(cached_values, table, length, attention.value_scales),
                attn_mask=(ages >= 0) & (ages < (attention.window or length)),
                scale=attention.scale,
                enable_gqa=True,
            )
            results.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(results)

    def _rms(self, x: Tensor, norm: Norm) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.model.spec.norm_epsilon) * norm.weight

    def _rotate(self, heads: Tensor, attention: Attention) -> Tensor:
        cos, sin = attention.cos[self.positions, None], attention.sin[self.positions, None]
        half = cos.shape[-1]
        first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)

    def _encode(self, values: Tensor, scales: Tensor | None) -> Tensor:
        if self.model.cache.format == "e4m3":
            return encode_fp8(values if scales is None else values / scales[:, None], "e4m3")
        dtype = self.model.cache.keys.dtype
        return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)

    def _gather(self, storage: Tensor, table: Tensor, length: int, scales: Tensor | None) -> Tensor:
        """[1, kv head, position, head_dim] in float32."""
        stored = storage[table[: ceil_div(length, BLOCK_TOKENS)]].transpose(0, 1).flatten(1, 2)[None, :, :length]
        if self.model.cache.format != "e4m3":
            return stored.float()
        return decode_fp8(stored, "e4m3") * (1 if scales is None else scales[:, None, None])
