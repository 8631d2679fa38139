"""Loads one rank's slice of every matrix, with the codes and scales that the whole matrix would have."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llama_wizard.checkpoint.inventory import Holding
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.formats.sources import require_finite
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.loading.weights import Loader, Packed, Plan
from llama_wizard.providers.reference.model.decoder import Attention, Exchange, Linear, Norm
from llama_wizard.providers.reference.model.link import Gather, Link, Sum
from llama_wizard.providers.reference.model.matrix import Matrix, join_rows
from llama_wizard.providers.reference.model.shares import Share
from llama_wizard.schemes import BLOCK_SIZE, Scheme


def _has_groups(scheme: Scheme) -> bool:
    return scheme.granularity in ("block", "group")


def _take_columns(matrix: Matrix, columns: range) -> Matrix:
    group = matrix.scheme.columns_per_scale(matrix.codes.shape[1])
    groups = slice(columns.start // group, ceil_div(columns.stop, group))
    scales, zeros = (None if grid is None else grid[:, groups].clone() for grid in (matrix.scales, matrix.zeros))
    codes = matrix.codes[:, columns.start : columns.stop].clone(memory_format=torch.contiguous_format)
    return replace(matrix, codes=codes, scales=scales, zeros=zeros)


def read_slice(
    checkpoint: Checkpoint, stored: StoredMatrix, scheme: Scheme, part: Tensor | range, threads: Executor | None = None
) -> Matrix:
    """`part` is rows, or a range of columns that starts a group. It reads as little more as the scales depend on."""
    if isinstance(part, range):
        needs_whole = scheme.is_quantized and not _has_groups(scheme)
    else:
        needs_whole = scheme.granularity == "tensor"
    if needs_whole or stored.scales or checkpoint.adapter:
        whole = checkpoint.matrix(stored, scheme, threads)
        return _take_columns(whole, part) if isinstance(part, range) else whole.take_rows(part)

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


@dataclass(frozen=True)
class _Cut:
    columns: range | None = None
    before: Exchange | None = None
    after: Exchange | None = None


def _keep_rows(plans: list[Plan], wanted: list[range]) -> None:
    """`wanted` counts through the rows of all the plans' parts, as the decoder orders them."""
    rows, first = torch.cat([torch.arange(part.start, part.stop) for part in wanted]), 0
    for plan in plans:
        for index, (stored, order) in enumerate(plan.parts):
            own = rows[(rows >= first) & (rows < first + stored.rows)] - first
            plan.parts[index] = stored, own if order is None else order[own]
            first += stored.rows


class SliceLoader(Loader):
    """The first matrix of a branch is cut by rows, and the second by the matching columns: one sum joins them."""

    def __init__(self, checkpoint: Checkpoint, holding: Holding, backend: Backend, length: int, link: Link) -> None:
        super().__init__(checkpoint, holding, backend, length)
        self._link, self._share = link, Share(checkpoint.spec, link.rank, link.size)
        share = self._share
        _keep_rows([self._head], [share.vocabulary[share.rank]])
        self._cuts = {self._head.name: _Cut(after=Gather(link, share.vocabulary))}
        for qkv, (attention_output,), up, (down,) in self._layers:
            _keep_rows(qkv, share.qkv_rows)
            _keep_rows(up, share.up_rows)
            self._cut_second(attention_output, share.queries)
            self._cut_second(down, share.inner)

    def _cut_second(self, plan: Plan, inputs: list[range]) -> None:
        link, share, group = self._link, self._share, plan.scheme.columns_per_scale(1)
        if plan.column_order is None and all(part.start % group == 0 for part in inputs):
            self._cuts[plan.name] = _Cut(inputs[share.rank], after=Sum(link, share.whole.hidden_size))
        else:
            # The cut would pass through groups of scales. Rows leave them whole, for one more exchange.
            _keep_rows([plan], [share.hidden[share.rank]])
            self._cuts[plan.name] = _Cut(before=Gather(link, inputs), after=Gather(link, share.hidden))

    def _check_embedding(self) -> None:
        if self._share.rank == 0:
            super()._check_embedding()

    def _pack(self, plan: Plan, threads: Executor | None) -> dict[str, Tensor]:
        columns, slices = self._cuts.get(plan.name, _Cut()).columns, []
        for stored, rows in plan.parts:
            part = columns or rows
            assert part is not None
            slices.append(read_slice(self._checkpoint, stored, plan.scheme, part, threads))
        return self._backend.pack(join_rows(slices))

    def _linear(self, plan: Plan, packed: Packed | None) -> Linear:
        cut = self._cuts.get(plan.name, _Cut())
        linear = replace(super()._linear(plan, packed), before=cut.before, after=cut.after)
        if cut.columns:  # the sum must hold the bias once
            return replace(linear, columns=len(cut.columns), bias=None if self._share.rank else linear.bias)
        return replace(linear, rows=sum(len(rows) for _, rows in plan.parts if rows is not None))

    def _attention(self, index: int, head_norms: list[Norm]) -> Attention:
        attention, heads = super()._attention(index, head_norms), self._share.kv_heads
        keys, values = (
            None if scales is None else scales[heads.start : heads.stop].clone()
            for scales in (attention.key_scales, attention.value_scales)
        )
        return replace(attention, key_scales=keys, value_scales=values)
