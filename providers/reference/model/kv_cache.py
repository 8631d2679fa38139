"""Storage for the paged KV cache. Which block holds what is the business of blocks.py."""

import torch
from torch import Tensor

from llama_wizard.architecture import ModelSpec
from llama_wizard.memory import BLOCK_TOKENS, VALUE_ALIGNMENT, round_up
from llama_wizard.providers.reference.model.matrix import DTYPES
from llama_wizard.providers.reference.model.pages import untouched
from llama_wizard.schemes import CacheFormat


class KVCache:
    """Keys are stored with tokens innermost, so that scores for a block are whole vectors."""

    def __init__(self, spec: ModelSpec, blocks: int, format: CacheFormat, device: torch.device) -> None:
        def allocate(*block_shape: int) -> Tensor:
            shape = (spec.layers, blocks, spec.kv_heads, *block_shape)
            dtype = torch.uint8 if format == "e4m3" else DTYPES[format]
            return untouched(shape, dtype) if device.type == "cpu" else torch.zeros(shape, dtype=dtype, device=device)

        self.format = format
        self.keys = allocate(spec.head_dim, BLOCK_TOKENS)
        self.values = allocate(BLOCK_TOKENS, round_up(spec.head_dim, VALUE_ALIGNMENT))

    def copy_block(self, source: int, target: int) -> None:
        for storage in (self.keys, self.values):
            storage[:, target] = storage[:, source]
