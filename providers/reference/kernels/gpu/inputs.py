"""The inputs of a product: a norm or activation is deferred, to run in one kernel with the product's rounding."""

from dataclasses import dataclass
from typing import Literal

import torch
import triton
from torch import Tensor

from llama_wizard.architecture.feed_forward import Activation
from llama_wizard.providers.reference.kernels.gpu.launching import launcher
from llama_wizard.providers.reference.kernels.gpu.triton_kernels import fp8, rowwise
from llama_wizard.providers.reference.model.matrix import DTYPES, decode_fp8, encode_fp8
from llama_wizard.providers.reference.model.weights import Linear, Norm
from llama_wizard.schemes import CacheFormat

InputFormat = CacheFormat
_NO_CEILING = 3e38


@dataclass(frozen=True)
class Deferred:
    """Rows, and the operation that they have yet to go through."""

    source: Tensor
    operation: Literal["copy", "rms", "layer"] | Activation = "copy"
    norm: Norm | None = None
    gated: bool = False
    padding: int = 0  # unused columns at the end of each half of a gated row
    limit: float = 0.0  # of "clamped_swiglu"

    @property
    def width(self) -> int:
        return self.source.shape[1] // (2 if self.gated else 1) - self.padding


def deferred_norm(x: Tensor, norm: Norm) -> Deferred:
    return Deferred(x, "layer" if norm.centred else "rms", norm)


@dataclass(frozen=True)
class Prepared:
    """value = code * the token's scale. e4m3 codes are uint8."""

    codes: Tensor
    scales: Tensor

    def dequantize(self) -> Tensor:
        values = decode_fp8(self.codes, "e4m3") if self.codes.dtype == torch.uint8 else self.codes.float()
        return values * self.scales[:, None]


def prepare(rows: Deferred, format: InputFormat, layer: Linear | None = None) -> Prepared:
    source, tokens, padded = rows.source, len(rows.source), triton.next_power_of_2(rows.width)
    codes = source.new_empty(tokens, rows.width, dtype=torch.uint8 if format == "e4m3" else DTYPES[format])
    scales = source.new_empty(tokens)
    if tokens:
        launcher(rowwise.prepare, tokens)(
            source,
            rows.norm.weight if rows.norm else None,
            rows.norm.bias if rows.norm else None,
            codes,
            scales,
            rows.width,
            rows.width + rows.padding,
            float(rows.norm.epsilon if rows.norm else 0),
            float(rows.limit),
            float((layer and layer.input_scale) or 0),
            float((layer and layer.input_ceiling) or _NO_CEILING),
            OPERATION=rows.operation,
            GATED=rows.gated,
            FORMAT=format,
            WIDTH=padded,
            num_warps=min(max(padded // 512, 1), 16),
        )
    return Prepared(codes, scales)


def prepare_in_torch(values: Tensor, format: InputFormat, layer: Linear | None = None) -> Prepared:
    """The reference for `prepare`, and its replacement."""
    peaks = values.abs().amax(1)
    if format == "e4m3":
        scales = (peaks.clamp(max=(layer and layer.input_ceiling) or _NO_CEILING) / fp8.E4M3_MAX.value).clamp(min=1e-30)
        scales = torch.full_like(peaks, layer.input_scale) if layer and layer.input_scale else scales
        return Prepared(encode_fp8(values / scales[:, None], "e4m3"), scales)
    scales = (peaks / rowwise.FP16_PEAK.value).clamp(min=1e-30) if format == "fp16" else torch.ones_like(peaks)
    return Prepared((values / scales[:, None]).to(DTYPES[format]), scales)
