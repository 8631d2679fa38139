"""The one internal form of a matrix, and quantization into it."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from llama_wizard.memory import ceil_div, round_up
from llama_wizard.schemes import BITS, BLOCK_SIZE, IQ4_VALUES, SUPERBLOCKS, Format, Scheme

DTYPES: dict[Format, torch.dtype] = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}

_SMALLEST_FP8_SCALE = 1e-30
_SCALE_CANDIDATES = 8
_WEIGHTS_PER_SAMPLE = 16
_RANGE_STRETCHES = (-0.1, 0.5, 1.1)  # the steps added to a group's range, in the candidates for its scale
_CALIBRATED_STRETCHES = (-0.4, -0.1, 0.2, 0.5, 0.8, 1.1, 1.5, 2.0)  # more exact, but too slow for every first start
_GIANT_OVER_USUAL_PEAK = 2.5
_MOST_GIANT = 8
_SMALLEST_FP16 = 2.0**-24
_SLICE_ELEMENTS = 2**18  # float32 copies of this size stay in the processor's cache
_CARD_SLICE_ELEMENTS = 2**23


@dataclass(frozen=True)
class Matrix:
    """value = (code - zero) * scale + offset.

    Codes are uint8 for FP8, int8 for both integer formats, or plain floats. An e2m1 code is the low
    four bits of an int8, and its groups have 16 or 32 columns. `schemes.Superblock` describes the formats that
    have factors, whose codes are uint8 and whose columns come in whole superblocks.
    """

    scheme: Scheme
    codes: Tensor  # [rows, columns]
    scales: Tensor | None  # [rows, groups of columns]: float16 for integers, and float32 for the others
    zeros: Tensor | None = None  # int8, on the grid of the scales
    column_order: Tensor | None = None  # int32: the product is x[:, column_order] @ values.T
    offsets: Tensor | None = None  # on the grid of the scales: float16 in superblocks, and otherwise float32
    factors: Tensor | None = None  # uint8: for each superblock, those on its scale and then those on its offset

    @property
    def arrays(self) -> dict[str, Tensor]:
        """By field, those that have a row for each of the matrix's."""
        fields = {name: getattr(self, name) for name in ("codes", "scales", "zeros", "offsets", "factors")}
        return {name: array for name, array in fields.items() if array is not None}

    def _with_each(self, change: Callable[[str, Tensor], Tensor]) -> "Matrix":
        changed: dict[str, Any] = {name: change(name, array) for name, array in self.arrays.items()}
        return replace(self, **changed)

    def take_rows(self, rows: Tensor | slice) -> "Matrix":
        return self._with_each(lambda name, array: array[rows])

    def pad_rows(self, extra: int) -> "Matrix":
        """With that many rows of zeros at its end."""
        return self._with_each(lambda name, array: pad(array, (0, 0, 0, extra))) if extra else self

    def take_columns(self, columns: range) -> "Matrix":
        """A copy of some columns, the first of which starts a group."""
        group = self.scheme.columns_per_scale(self.codes.shape[1])
        first, last = columns.start // group, ceil_div(columns.stop, group)
        factors = self.scheme.superblock.factors if self.scheme.superblock else 0
        parts = {"codes": slice(columns.start, columns.stop), "factors": slice(first * factors, last * factors)}
        return self._with_each(
            lambda name, array: array[:, parts.get(name, slice(first, last))].clone(
                memory_format=torch.contiguous_format
            )
        )

    def _by_group(self, scales: Tensor) -> tuple[int, Tensor, Tensor | None]:
        """The size of the smallest groups, with their scales and offsets in float32."""
        if not (superblock := self.scheme.superblock):
            return self.scheme.columns_per_scale(self.codes.shape[1]), scales.float(), self.offsets
        assert self.factors is not None
        factors = self.factors.unflatten(1, (-1, superblock.factors)).float()
        if self.offsets is None:
            centred = factors - 2 ** (superblock.factor_bits - 1)
            return superblock.group_size, (centred * scales[:, :, None]).flatten(1), None
        on_scale, on_offset = factors.chunk(2, dim=2)
        offsets = (on_offset * self.offsets[:, :, None]).flatten(1)
        return superblock.group_size, (on_scale * scales[:, :, None]).flatten(1), offsets

    def dequantize(self) -> Tensor:
        """The weights in float32, with their columns in the order of the inputs."""
        if self.scales is None:
            values = self.codes.float()
        else:
            group, scales, offsets = self._by_group(self.scales)
            grouped = _grouped(decode(self.codes, self.scheme.format), group)
            if self.zeros is not None:
                grouped = grouped - self.zeros[:, :, None]
            grouped = grouped * scales[:, :, None]
            if offsets is not None:
                grouped += offsets[:, :, None]
            values = grouped.flatten(1)[:, : self.codes.shape[1]]
        return values if self.column_order is None else values[:, self.column_order.argsort()]


Quantizer = Callable[[Tensor, Scheme, Executor | None], Matrix]


def join_rows(parts: list[Matrix]) -> Matrix:
    """The parts share a scheme and a column order. Each keeps its own scales."""
    if len(parts) == 1:
        return parts[0]
    return parts[0]._with_each(lambda name, array: torch.cat([part.arrays[name] for part in parts]))


def decode_fp8(codes: Tensor, format: Format) -> Tensor:
    """By way of fp16's bits, which works on devices that have no FP8 type."""
    bits = codes.view(torch.int8).to(torch.int16) * 256
    if format == "e5m2":
        return bits.view(torch.float16).float()
    return ((bits >> 1) & ~0x4000).view(torch.float16).float() * 256


def decode(codes: Tensor, format: Format) -> Tensor:
    """What quantized codes stand for, before any zero point or scale."""
    if format == "e2m1":
        # Its sign, exponent and mantissa, in an fp16's places, make 2^-14 of the value.
        bits = codes.to(torch.int16)
        return ((bits & 8) << 12 | (bits & 7) << 9).view(torch.float16).float() * 2**14
    if format == "iq4_xs":
        return torch.tensor(IQ4_VALUES, dtype=torch.float32, device=codes.device)[codes.int()]
    if (superblock := SUPERBLOCKS.get(format)) and not superblock.has_offsets:
        return codes.float() - (1 << (superblock.bits - 1))
    return decode_fp8(codes, format) if format in DTYPES else codes.float()


def encode_fp8(values: Tensor, format: Format) -> Tensor:
    limit = torch.finfo(DTYPES[format]).max
    return values.clamp(-limit, limit).to(DTYPES[format]).view(torch.uint8)


def peak_of(values: Tensor) -> float:
    """The largest magnitude, or NaN if there is one."""
    return max(-float(values.amin()), float(values.amax()))


def portable_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded up to `dtype`, to which other programs cast them. Rounding down would clip the largest values."""
    rounded = scales.clamp(min=_SMALLEST_FP16).to(dtype)
    return torch.where(rounded < scales, rounded.nextafter(rounded * 2), rounded)


def _grouped(values: Tensor, group: int) -> Tensor:
    rows, columns = values.shape
    padding = -columns % group
    return (pad(values, (0, padding)) if padding else values).reshape(rows, -1, group)


def _best_stretch(sizes: Tensor, format: Format) -> Tensor:
    """For each row, the factor on its scale that best rounds its largest weights.

    FP8's error is relative, so the largest weights carry most of it. This takes a fifth off the KL.
    """
    factors = 2 ** (torch.arange(_SCALE_CANDIDATES) / _SCALE_CANDIDATES)
    scaled = sizes[:, None, :] / factors[:, None]
    errors = (scaled - decode_fp8(encode_fp8(scaled, format), format)).square().sum(2) * factors.square()
    return factors[errors.argmin(1, keepdim=True)]


def _fp8_scales(groups: Tensor, scheme: Scheme, tensor_peak: float) -> Tensor:
    def scales_for(peaks: Tensor) -> Tensor:
        return (peaks / torch.finfo(DTYPES[scheme.format]).max).clamp(min=_SMALLEST_FP8_SCALE)

    if scheme.granularity == "tensor":
        return scales_for(torch.full(groups.shape[:2], tensor_peak))
    if scheme.granularity == "block":
        blocks = groups.abs().amax(2).split(BLOCK_SIZE)
        return scales_for(torch.cat([block.amax(0).expand_as(block) for block in blocks]))
    if scheme.granularity == "group":
        return scales_for(groups.abs().amax(2))
    largest = _grouped(groups[:, 0].abs(), _WEIGHTS_PER_SAMPLE).amax(2)
    scales = scales_for(largest.amax(1, keepdim=True))
    return scales * _best_stretch(largest / scales, scheme.format)


def _integer_scales(groups: Tensor, scheme: Scheme, signed: bool) -> Tensor:
    lowest = -(1 << (BITS[scheme.format] - 1))
    low, high = groups.amin(2), groups.amax(2)
    if not signed:
        return torch.maximum(low / lowest, high / (-lowest - 0.5))
    # With its sign, a scale puts each group's extreme on the one code that has no opposite.
    ideal = torch.where(-low > high, low, high) / lowest
    return ideal.abs().clamp(_SMALLEST_FP16, torch.finfo(torch.float16).max).copysign(ideal).half()


def _column_importance(weight: Tensor) -> Tensor:
    """How much each column's errors count, judged from the weights alone.

    The few inputs that grow to thousands of times the others meet columns that hold a giant weight.
    """
    peaks = torch.maximum(weight.amax(0), -weight.amin(0)).float()
    giant = _GIANT_OVER_USUAL_PEAK * peaks.median().clamp(min=_SMALLEST_FP16)
    return 1 + (peaks / giant).clamp(max=_MOST_GIANT) ** 4


def _scales_and_zeros(
    groups: Tensor, importance: Tensor, format: Format, stretches: tuple[float, ...]
) -> tuple[Tensor, Tensor]:
    """For each group, the best of a few grids of codes. A finer grid clips the extremes and rounds the rest better.

    Each grid is centred on the group's range, and its scale is then fitted to its codes by weighted least squares.
    """
    steps = 2 ** BITS[format] - 1
    highest = steps // 2
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    candidates = []
    for stretch in stretches:
        scales = ((high - low) / (steps + stretch)).clamp_(min=_SMALLEST_FP16)
        zeros = (-0.5 - (high + low) / 2 / scales).round_().clamp_(-highest - 1, highest)
        multiples = (groups / scales).round_().clamp_(-highest - 1 - zeros, highest - zeros)
        weighted = multiples * importance
        agreement = torch.linalg.vecdot(weighted, groups)
        fitted = agreement / torch.linalg.vecdot(weighted, multiples).clamp_(min=1)
        # The squared error is the group's own sum of squares, less this.
        candidates.append((fitted * agreement, fitted, zeros[:, :, 0]))
    explained, scales, zeros = candidates[0]
    for other_explained, other_scales, other_zeros in candidates[1:]:
        is_better = other_explained > explained
        scales, zeros = other_scales.where(is_better, scales), other_zeros.where(is_better, zeros)
        explained = torch.maximum(explained, other_explained)
    return scales.clamp_(_SMALLEST_FP16, torch.finfo(torch.float16).max).half(), zeros.to(torch.int8)


def encode(scaled: Tensor, format: Format) -> Tensor:
    """The nearest codes to values that are already divided by their scales."""
    if format in DTYPES:
        return encode_fp8(scaled, format)
    lowest = -(2 ** (BITS[format] - 1))
    return scaled.round_().clamp_(lowest, -lowest - 1).to(torch.int8)


def quantize(
    weight: Tensor,
    scheme: Scheme,
    threads: Executor | None = None,
    export_dtype: torch.dtype | None = None,
    measured_importance: Tensor | None = None,
) -> Matrix:
    """Works through slices of rows, so that no float32 copy of the whole tensor is made.

    With `export_dtype`, scales are positive and of that type, as other programs expect them.
    `measured_importance` is how much each column's errors count, from 1 up. It guides the search for zero points and
    their scales.
    """
    if not scheme.is_quantized:
        return Matrix(scheme, weight.to(DTYPES[scheme.format]), None)
    assert not (scheme.superblock or scheme.has_offsets), f"{scheme} is only ever read from a file"
    rows, columns = weight.shape
    tensor_peak = peak_of(weight) if scheme.granularity == "tensor" else 0.0
    slice_elements = _SLICE_ELEMENTS if weight.is_cpu else _CARD_SLICE_ELEMENTS
    step = round_up(slice_elements // columns + 1, BLOCK_SIZE if scheme.granularity == "block" else 1)
    codes = torch.empty(rows, columns, dtype=torch.uint8 if scheme.is_fp8 else torch.int8)
    importance, stretches = None, _RANGE_STRETCHES if measured_importance is None else _CALIBRATED_STRETCHES
    if scheme.has_zeros:
        by_column = _column_importance(weight) if measured_importance is None else measured_importance.to(weight.device)
        importance = _grouped(by_column[None], scheme.columns_per_scale(columns))

    def quantize_slice(start: int) -> Matrix:
        groups, zeros = _grouped(weight[start : start + step].float(), scheme.columns_per_scale(columns)), None
        if scheme.is_fp8:
            scales = _fp8_scales(groups, scheme, tensor_peak)
        elif importance is not None:
            scales, zeros = _scales_and_zeros(groups, importance, scheme.format, stretches)
        else:
            scales = _integer_scales(groups, scheme, signed=export_dtype is None)
        if export_dtype:
            scales = portable_scales(scales, export_dtype)
        scaled = groups / scales.float()[:, :, None]
        if zeros is not None:
            scaled += zeros.float()[:, :, None]
        codes[start : start + step] = encode(scaled, scheme.format).flatten(1)[:, :columns]
        return Matrix(scheme, codes[:0], scales, zeros)

    starts = range(0, rows, step)
    slices = threads.map(quantize_slice, starts) if threads else map(quantize_slice, starts)
    return replace(join_rows(list(slices)), codes=codes)
