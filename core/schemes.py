"""How a matrix is stored, as plain data that the planner, the loader and the kernels share."""

from dataclasses import dataclass
from typing import Literal

FloatFormat = Literal["bf16", "fp16", "fp32"]
SuperblockFormat = Literal["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"]
Format = Literal["e4m3", "e5m2", "int8", "int4", "e2m1", FloatFormat, SuperblockFormat]
CacheFormat = Literal["e4m3", "bf16", "fp16", "fp32"]
Granularity = Literal["row", "tensor", "block", "group"]

SUPERBLOCK_SIZE = 256
# What the sixteen codes of IQ4_NL and IQ4_XS stand for.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Superblock:
    """A format with two levels of scales, as GGUF's K-quants have. csrc/superblocks.h mirrors these.

    256 columns share an fp16 scale, and each group among them has a small integer factor on it. With offsets, they
    also share an fp16 offset, on which each group has a second factor. Codes and factors are stored unsigned.
    Without offsets, both count from the middle of their range.
    """

    bits: int
    group_size: int
    factor_bits: int
    has_offsets: bool

    @property
    def groups(self) -> int:
        return SUPERBLOCK_SIZE // self.group_size

    @property
    def factors(self) -> int:
        return 2 * self.groups if self.has_offsets else self.groups

    @property
    def size(self) -> int:
        """The bytes of one row's superblock."""
        return (SUPERBLOCK_SIZE * self.bits + self.factors * self.factor_bits) // 8 + (4 if self.has_offsets else 2)


SUPERBLOCKS: dict[Format, Superblock] = {
    "q2_k": Superblock(bits=2, group_size=16, factor_bits=4, has_offsets=True),
    "q3_k": Superblock(bits=3, group_size=16, factor_bits=6, has_offsets=False),
    "q4_k": Superblock(bits=4, group_size=32, factor_bits=6, has_offsets=True),
    "q5_k": Superblock(bits=5, group_size=32, factor_bits=6, has_offsets=True),
    "q6_k": Superblock(bits=6, group_size=16, factor_bits=8, has_offsets=False),
    "iq4_xs": Superblock(bits=4, group_size=32, factor_bits=8, has_offsets=False),
}

BITS: dict[Format, int] = {"e4m3": 8, "e5m2": 8, "int8": 8, "int4": 4, "e2m1": 4, "bf16": 16, "fp16": 16, "fp32": 32}
BITS |= {format: superblock.bits for format, superblock in SUPERBLOCKS.items()}
BLOCK_SIZE = 128
GROUP_SIZES = (32, 64, 128, 256)
SMALLEST_GROUP = 16  # that a checkpoint may bring


@dataclass(frozen=True)
class Scheme:
    format: Format
    granularity: Granularity = "row"
    group_size: int = 0  # columns that share a scale, when the granularity is "group"
    has_zeros: bool = False  # each scale has a zero point
    has_offsets: bool = False  # each scale comes with a number that is added to its weights

    @property
    def superblock(self) -> Superblock | None:
        return SUPERBLOCKS.get(self.format)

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
        if self.superblock:
            return self.format.upper()
        scales = f"groups of {self.group_size}" if self.granularity == "group" else f"by {self.granularity}"
        if self.is_fp8 or self.format == "e2m1":
            return f"fp{BITS[self.format]} ({self.format} {scales})"
        extras = ", with zero points" if self.has_zeros else ", with offsets" if self.has_offsets else ""
        return f"{self.format} ({scales}{extras})"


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
