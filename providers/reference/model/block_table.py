"""An embedding table that stays in a GGUF file's quantized blocks. Only the rows that are looked up are decoded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llama_wizard import ggml_types


class BlockTable:
    """Gives float32 rows for a list of tokens. `blocks` does the same with uint8 rows."""

    def __init__(self, blocks: Any, type: str) -> None:
        from gguf import GGMLQuantizationType, dequantize  # only a GGUF model pays for this import

        kind = ggml_types.BY_NAME[type]
        self.shape = (blocks.shape[0], blocks.shape[1] // kind.block_bytes * kind.block_size)
        self._blocks, self._type, self._dequantize = blocks, GGMLQuantizationType(kind.number), dequantize

    def __getitem__(self, tokens: Sequence[int]) -> np.ndarray:
        rows: np.ndarray = self._dequantize(self._blocks[tokens], self._type)
        return rows
