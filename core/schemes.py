"""How a matrix is stored, as plain data that the planner, the loader and the kernels share."""

from dataclasses import dataclass
from typing import Literal

FloatFormat = Literal["bf16", "fp16", "fp32"]
Format = Literal["e4m3", "e5m2", "int8", "int4", "e2m1", "bf16", "fp16", "fp32"]
CacheFormat = Literal["e4m3", "bf16", "fp16", "fp32"]
Granularity = Literal["row", "tensor", "block", "group"]

BITS: dict[Format, int] = {"e4m3": 8, "e5m2": 8, "int8": 8, "int4": 4, "e2m1": 4, "bf16": 16, "fp16": 16, "fp32": 32}
BLOCK_SIZE = 128
GROUP_SIZES = (32, 64, 128, 256)
SMALLEST_GROUP = 16  # that a checkpoint may bring


@dataclass(frozen=True)
class Scheme:
    format: Format
    granularity: Granularity = "row"
    group_size: int = 0  # columns that share a scale, when the granularity is "group"
    has_zeros: bool = False  # each scale has a zero point

    @property
    def is_fp8(self) -> bool:
        return self.format in ("e4m3", "e5m2")

    @property
    def is_quantized(self) -> bool:
        return BITS[self.format] <= 8

    def columns_per_scale(self, columns: int) -> int:
        return {"block": BLOCK_SIZE, "group": self.group_size}.get(self.granularity, columns)

    def __str__(self) -> str:
        if not self.is_quantized:
            return self.format
        scales = f"groups of {self.group_size}" if self.granularity == "group" else f"by {self.granularity}"
        if self.is_fp8 or self.format == "e2m1":
            return f"fp{BITS[self.format]} ({self.format} {scales})"
        return f"{self.format} ({scales}{', with zero points' * self.has_zeros})"


DEFAULT_INT8 = Scheme("int8", "group", 64)
# What `int4` means when no group size is given. `scheme_for` adds int8 where it pays most.
DEFAULT_INT4 = Scheme("int4", "group", 64, has_zeros=True)
# An FP8 output head costs up to ten times the KL of all the other layers together.
QUANTIZED_HEAD = DEFAULT_INT8

_LAYERS_FOR_EACH_WIDE_DOWN = 12


def scheme_for(main: Scheme, role: str, layer: int, layers: int) -> Scheme:
    """The scheme of one matrix, in a model that is quantized to `main` as it loads.

    For their size, two kinds of matrix lose several times as much to 4 bits as the rest: attention's value
    projection, and the last layers' down projection, whose error no later layer corrects.
    """
    is_among_last = layers - layer <= layers // _LAYERS_FOR_EACH_WIDE_DOWN
    if main == DEFAULT_INT4 and (role == "value" or (role == "down" and is_among_last)):
        return DEFAULT_INT8
    return main
