"""Loads one rank's slice of every matrix, with the codes and scales that the whole matrix would have."""

from concurrent.futures import Executor
from dataclasses import replace

import torch
from torch import Tensor

from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.inventory.contents import StoredSchemePolicy
from llama_wizard.inventory.placement import StoredLayer
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.formats.sources import require_finite
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.loading.weights import Joined, Loader
from llama_wizard.providers.reference.model.link import Gather, Link, Sum
from llama_wizard.providers.reference.model.matrix import Matrix
from llama_wizard.providers.reference.model.shares import Share
from llama_wizard.providers.reference.model.weights import Entry, Weights
from llama_wizard.schemes import BLOCK_SIZE, Scheme


def _has_groups(scheme: Scheme) -> bool:
    return scheme.granularity in ("block", "group")


def read_slice(
    checkpoint: Checkpoint, stored: StoredMatrix, scheme: Scheme, part: Tensor | range, threads: Executor | None = None
) -> Matrix:
    """`part` is rows, or a range of columns that starts a group. It reads as little more as the scales depend on."""
    if isinstance(part, range):
        needs_whole = scheme.is_quantized and not _has_groups(scheme)
    else:
        needs_whole = scheme.granularity == "tensor"
    needs_whole |= scheme.has_zeros  # the search for those weighs each column by all of its rows
    if needs_whole or stored.packing != "plain" or checkpoint.adapter:
        whole = checkpoint.matrix(stored, scheme, threads)
        return whole.take_columns(part) if isinstance(part, range) else whole.take_rows(part)

    def rounded(weight: Tensor) -> Matrix:
        return checkpoint.rounded(stored, require_finite(weight, stored.weight), scheme, threads)

    weight = checkpoint.mapped(stored.weight)
    if isinstance(part, range):
        return rounded(weight[:, part.start : part.stop].clone(memory_format=torch.contiguous_format))
    if scheme.granularity != "block":
        return rounded(weight[part])
    rows = torch.arange(stored.rows)
    in_same_blocks = rows[torch.isin(rows // BLOCK_SIZE, part // BLOCK_SIZE)]
    return rounded(weight[in_same_blocks]).take_rows(torch.searchsorted(in_same_blocks, part))


def _keep_rows(pieces: list[Joined], wanted: list[range]) -> list[Joined]:
    """`wanted` counts through the rows of all the pieces' parts, as the decoder orders them."""
    rows, first, kept = torch.cat([torch.arange(part.start, part.stop) for part in wanted]), 0, []
    for piece in pieces:
        kept.append(replace(piece, parts=[]))
        for stored, order in piece.parts:
            own = rows[(rows >= first) & (rows < first + stored.rows)] - first
            kept[-1].parts.append((stored, own if order is None else order[own]))
            first += stored.rows
    return kept


def _inputs_of(share: Share, role: str) -> list[range]:
    """Each rank's columns of the input of a branch's second matrix."""
    return share.queries if role == "output" else share.inner


class SliceLoader(Loader):
    """The first matrix of a branch is cut by rows, and the second by the matching columns: one sum joins them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        policy: StoredSchemePolicy,
        backend: Backend,
        threads: Executor | None,
        share: Share,
    ) -> None:
        super().__init__(checkpoint, policy, backend, threads)
        self._share = share

    def _cut(self, role: str, pieces: list[Joined]) -> list[Joined]:
        share = self._share
        rows = {"head": [share.vocabulary[share.rank]], "qkv": share.qkv_rows, "up": share.up_rows}
        if role in rows:
            return _keep_rows(pieces, rows[role])
        (piece,), inputs = pieces, _inputs_of(share, role)
        if piece.column_order is None and all(part.start % piece.scheme.columns_per_scale(1) == 0 for part in inputs):
            return [replace(piece, columns=inputs[share.rank])]
        # The cut would pass through groups of scales. A cut by rows leaves them whole, for one more collective.
        return _keep_rows(pieces, [share.hidden[share.rank]])

    def _read(self, stored: StoredMatrix, joined: Joined, rows: Tensor | None) -> Matrix:
        part = joined.columns or rows
        assert part is not None
        return read_slice(self._checkpoint, stored, joined.scheme, part, self._threads)

    def _linear(self, role: str, joined: Joined) -> Entry:
        entry = super()._linear(role, joined)
        if joined.columns and self._share.rank:  # the sum must hold the bias once
            entry.arrays.pop("bias", None)
        return entry

    def _cache_scales(self, stored: StoredLayer, attention: AttentionSpec) -> dict[str, Tensor]:
        heads = self._share.kv_heads
        return {role: each[heads.start : heads.stop] for role, each in super()._cache_scales(stored, attention).items()}


def add_collectives(weights: Weights, share: Share, link: Link) -> None:
    """Joins each of the rank's slices to those of the other ranks."""
    hidden = share.whole.hidden_size
    (head,) = weights.outer.linears["head"]
    weights.outer.linears["head"] = (replace(head, after=Gather(link, share.vocabulary)),)
    for layer in weights.layers.values():
        for role in ("output", "down"):
            (linear,) = layer.linears[role]
            if linear.rows == hidden:  # it was cut by columns
                linear = replace(linear, after=Sum(link, hidden))
            else:
                linear = replace(linear, before=Gather(link, _inputs_of(share, role)), after=Gather(link, share.hidden))
            layer.linears[role] = (linear,)
