"""The types of a GGUF file's tensors, and the scheme in which each is held with its values unchanged."""

from dataclasses import dataclass

from llama_wizard.memory import matrix_bytes
from llama_wizard.schemes import SUPERBLOCK_SIZE, SUPERBLOCKS, Format, Scheme


@dataclass(frozen=True)
class GgmlType:
    name: str
    number: int
    block_size: int  # the weights in a block, of which a row has a whole number
    block_bytes: int
    scheme: Scheme | None = None  # None for a type that no kernel runs

    def stored_bytes(self, elements: int) -> int:
        return elements // self.block_size * self.block_bytes

    @property
    def is_widened(self) -> bool:
        """It takes more bytes in memory than in the file."""
        return self.scheme is not None and matrix_bytes(1, self.block_size, self.scheme) > self.block_bytes


def _in_superblocks(format: Format) -> Scheme:
    return Scheme(format, "group", SUPERBLOCK_SIZE, has_offsets=SUPERBLOCKS[format].has_offsets)


_TYPES = (
    GgmlType("F32", 0, 1, 4, Scheme("fp32")),
    GgmlType("F16", 1, 1, 2, Scheme("fp16")),
    GgmlType("Q4_0", 2, 32, 18, Scheme("int4", "group", 32)),
    GgmlType("Q4_1", 3, 32, 20, Scheme("int4", "group", 32, has_offsets=True)),
    GgmlType("Q5_0", 6, 32, 22, Scheme("int8", "group", 32)),
    GgmlType("Q5_1", 7, 32, 24, Scheme("int8", "group", 32, has_offsets=True)),
    GgmlType("Q8_0", 8, 32, 34, Scheme("int8", "group", 32)),
    GgmlType("Q8_1", 9, 32, 40),
    GgmlType("Q2_K", 10, 256, 84, _in_superblocks("q2_k")),
    GgmlType("Q3_K", 11, 256, 110, _in_superblocks("q3_k")),
    GgmlType("Q4_K", 12, 256, 144, _in_superblocks("q4_k")),
    GgmlType("Q5_K", 13, 256, 176, _in_superblocks("q5_k")),
    GgmlType("Q6_K", 14, 256, 210, _in_superblocks("q6_k")),
    GgmlType("Q8_K", 15, 256, 292),
    GgmlType("IQ2_XXS", 16, 256, 66),
    GgmlType("IQ2_XS", 17, 256, 74),
    GgmlType("IQ3_XXS", 18, 256, 98),
    GgmlType("IQ1_S", 19, 256, 50),
    GgmlType("IQ4_NL", 20, 32, 18, Scheme("int8", "group", 32)),
    GgmlType("IQ3_S", 21, 256, 110),
    GgmlType("IQ2_S", 22, 256, 82),
    GgmlType("IQ4_XS", 23, 256, 136, _in_superblocks("iq4_xs")),
    GgmlType("I8", 24, 1, 1),
    GgmlType("I16", 25, 1, 2),
    GgmlType("I32", 26, 1, 4),
    GgmlType("I64", 27, 1, 8),
    GgmlType("F64", 28, 1, 8),
    GgmlType("IQ1_M", 29, 256, 56),
    GgmlType("BF16", 30, 1, 2, Scheme("bf16")),
    GgmlType("TQ1_0", 34, 256, 54),
    GgmlType("TQ2_0", 35, 256, 66),
    GgmlType("MXFP4", 39, 32, 17, Scheme("e2m1", "group", 32)),
    GgmlType("NVFP4", 40, 64, 36),
    GgmlType("Q1_0", 41, 128, 18),
)
BY_NAME = {each.name: each for each in _TYPES}
_BY_NUMBER = {each.number: each for each in _TYPES}


def ggml_type(number: int) -> GgmlType | None:
    return _BY_NUMBER.get(number)
