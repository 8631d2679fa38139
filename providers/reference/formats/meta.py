"""Meta's consolidated.NN.pth files, presented as the tensors of transformers' Llama."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llama_wizard.checkpoint.claims import leftover_error
from llama_wizard.checkpoint.stored import FETCH_AGAIN, StoredTensor
from llama_wizard.errors import BadInputError
from llama_wizard.providers.reference.formats.sources import PickleSource

# Each module's name in transformers, and the axis along which ranks share it. Every rank has the whole of a norm.
_MODULES: dict[str, tuple[str, int | None]] = {
    "tok_embeddings": ("model.embed_tokens", 0),
    "norm": ("model.norm", None),
    "output": ("lm_head", 0),
    "attention_norm": ("input_layernorm", None),
    "ffn_norm": ("post_attention_layernorm", None),
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
    "feed_forward.w3": ("mlp.up_proj", 0),
}
_NAME = re.compile(r"(layers\.\d+\.)?(.+)\.weight")


def halves_order(heads: int, head_dim: int, rotated: int) -> Tensor:
    """The order of rows in which a rotation of adjacent pairs becomes a rotation of two halves."""
    within = torch.cat([torch.arange(0, rotated, 2), torch.arange(1, rotated, 2), torch.arange(rotated, head_dim)])
    return (torch.arange(heads)[:, None] * head_dim + within).flatten()


class MetaSource:
    """Joins the parts of each tensor that Meta's tensor-parallel ranks hold."""

    def __init__(self, files: list[Path], config: dict[str, Any]) -> None:
        self._ranks = [PickleSource([file]) for file in files]
        self._config = config
        self._pieces: dict[str, tuple[list[tuple[PickleSource, StoredTensor]], int]] = {}
        self.tensors: dict[str, StoredTensor] = {}
        for name in dict.fromkeys(name for rank in self._ranks for name in rank.tensors):
            for rank, file in zip(self._ranks, files, strict=True):
                if name not in rank.tensors:
                    raise BadInputError(f"{file} has no tensor {name}.", FETCH_AGAIN)
            if not name.endswith("rope.freqs"):
                self._join(name)
        self._require_every_rank(files)

    def _join(self, name: str) -> None:
        pieces = [(rank, rank.tensors[name]) for rank in self._ranks]
        first, match = pieces[0][1], _NAME.fullmatch(name)
        if not match or match[2] not in _MODULES:
            raise leftover_error(first.file, name)
        module, axis = _MODULES[match[2]]
        if axis is None or len(first.shape) != 2:
            pieces, axis = pieces[:1], 0
        elif match[2] == "tok_embeddings" and first.shape[1] != self._config["hidden_size"]:
            axis = 1  # before Llama 3
        elif match[2] in ("attention.wk", "attention.wv"):
            # With more ranks than key heads, neighbouring ranks hold copies of one.
            pieces = pieces[:: max(len(pieces) // self._config["num_key_value_heads"], 1)]
        for _, piece in pieces[1:]:
            if piece.dtype != first.dtype or len(piece.shape) != 2 or piece.shape[1 - axis] != first.shape[1 - axis]:
                raise piece.refuse(f"does not fit its part in {first.file.name}")
        shape = tuple(
            sum(piece.shape[axis] for _, piece in pieces) if index == axis else size
            for index, size in enumerate(first.shape)
        )
        ours = f"model.{match[1]}{module}.weight" if match[1] else f"{module}.weight"
        self._pieces[ours] = pieces, axis
        self.tensors[ours] = StoredTensor(ours, first.file, first.dtype, shape, 0, sum(each.size for _, each in pieces))

    def _require_every_rank(self, files: list[Path]) -> None:
        queries = self.tensors.get("model.layers.0.self_attn.q_proj.weight")
        expected = self._config["num_attention_heads"] * self._config["head_dim"]
        if queries and queries.shape and queries.shape[0] < expected:
            raise BadInputError(
                f"Up to {files[-1]}, layers.0.attention.wq.weight has {queries.shape[0]} of its {expected} rows.",
                f"Check that consolidated.{len(files):02}.pth and any later shards are there.",
            )

    def settled_config(self) -> dict[str, Any]:
        """params.json leaves these to be worked out, so the tensors decide."""
        names = {"vocab_size": "model.embed_tokens.weight", "intermediate_size": "model.layers.0.mlp.up_proj.weight"}
        found = {key: self.tensors.get(name) for key, name in names.items()}
        sizes = {key: tensor.shape[0] for key, tensor in found.items() if tensor and tensor.shape}
        return self._config | sizes | {"tie_word_embeddings": "lm_head.weight" not in self.tensors}

    def read(self, tensor: StoredTensor) -> Tensor:
        pieces, axis = self._pieces[tensor.name]
        parts = [rank.read(piece) for rank, piece in pieces]
        values = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
        if tensor.name.endswith(("q_proj.weight", "k_proj.weight")):
            head_dim = self._config["head_dim"]
            return values[halves_order(len(values) // head_dim, head_dim, head_dim)]
        return values

    def map(self, tensor: StoredTensor) -> Tensor:
        (rank, piece), *others = self._pieces[tensor.name][0]
        return self.read(tensor) if others or ".layers." in tensor.name else rank.map(piece)
