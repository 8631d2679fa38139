"""Plain torch on any device: the reference for the C kernels, and the GPU path."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from llama_wizard.architecture import Activation
from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.batch import Batch
from llama_wizard.providers.reference.decoder import Linear, Norm, decode
from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.interface import Forward, Logits, Model
from llama_wizard.providers.reference.quantize import Matrix, decode_fp8, encode_fp8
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

    def compile(self, model: Model, max_tokens: int) -> Forward:
        @torch.inference_mode()
        def forward(batch: Batch) -> Logits:
            embedded = model.weights.embedding[torch.tensor(batch.tokens)].to(self.device, torch.float32)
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
        self.cos, self.sin = model.cos[self.positions, None], model.sin[self.positions, None]

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        spec = self.model.spec
        if spec.norm == "layer":
            return functional.layer_norm(x, (spec.hidden_size,), norm.weight, norm.bias, spec.norm_epsilon)
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + spec.norm_epsilon) * norm.weight

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        if not len(x):
            return x.new_empty(0, layer.rows)
        if self.backend.uses_fp8_cores(layer.scheme):
            result = torch_linear.scaled_mm(x, layer)
        else:
            # Pythia's logits are near 800, where 16 bits can't tell the likely tokens apart.
            is_head = layer is self.model.weights.head
            result = torch_linear.weight_only(x, layer, torch.float32 if is_head else self.backend.compute_dtype)
        if layer.bias is not None:
            result += layer.bias
        return result if residual is None else result + residual

    def activate(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.model.spec.activation]
        if not self.model.spec.gated:
            return activation(x)
        gate, up = x.chunk(2, dim=1)
        return activation(gate) * up

    def select(self, x: Tensor) -> Tensor:
        return x[self.output_rows]

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        spec, cache = self.model.spec, self.model.cache
        heads = qkv.reshape(len(qkv), -1, spec.head_dim)
        queries, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        cached_keys, cached_values = (
            cache.keys[layer].transpose(2, 3),
            cache.values[layer, ..., : spec.head_dim],
        )
        cached_keys[self.blocks, :, self.offsets] = self._encode(self._rotate(keys))
        cached_values[self.blocks, :, self.offsets] = self._encode(values)
        queries = self._rotate(queries)

        results = []
        for span, table, first in zip(self.batch.spans, self.tables, self.batch.starts, strict=False):
            rows, length = slice(first, first + len(span.tokens)), span.start + len(span.tokens)
            result = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1)[None],
                self._gather(cached_keys, table, length),
                self._gather(cached_values, table, length),
                attn_mask=torch.arange(length, device=qkv.device) <= self.positions[rows, None],
                enable_gqa=True,
            )
            results.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(results)

    def _rotate(self, heads: Tensor) -> Tensor:
        half = self.cos.shape[-1]
        first, second, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin, rest], dim=-1)

    def _encode(self, values: Tensor) -> Tensor:
        if self.model.cache.format == "e4m3":
            return encode_fp8(values, "e4m3")
        dtype = self.model.cache.keys.dtype
        return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)

    def _gather(self, storage: Tensor, table: Tensor, length: int) -> Tensor:
        """[1, kv head, position, head_dim] in float32."""
        stored = storage[table[: ceil_div(length, BLOCK_TOKENS)]].transpose(0, 1).flatten(1, 2)[None, :, :length]
        return decode_fp8(stored, "e4m3") if self.model.cache.format == "e4m3" else stored.float()
