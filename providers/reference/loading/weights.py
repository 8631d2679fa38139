"""Builds the decoder's weights from a checkpoint, holding one source tensor at a time."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from llama_wizard.architecture import Rope
from llama_wizard.checkpoint.inventory import Holding, StoredNorm
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.checkpoint.stored import StoredTensor
from llama_wizard.hub import Progress
from llama_wizard.providers.reference.formats.meta import halves_order
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.model.decoder import Attention, Fused, Layer, Linear, Norm, Weights
from llama_wizard.providers.reference.model.host_memory import release_heap
from llama_wizard.providers.reference.model.matrix import join_rows
from llama_wizard.providers.reference.model.rope import rotary_tables
from llama_wizard.schemes import Scheme

Packed = dict[str, dict[str, Tensor]]  # each matrix's arrays, by its name


@dataclass(frozen=True)
class Plan:
    """Stored matrices that become one, each with the order to take its rows in."""

    scheme: Scheme
    column_order: Tensor | None
    parts: list[tuple[StoredMatrix, Tensor | None]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.parts[0][0].name

    @property
    def stored_bytes(self) -> int:
        return sum(part.weight.size for part, _ in self.parts)

    def admits(self, scheme: Scheme, column_order: Tensor | None) -> bool:
        if self.column_order is None or column_order is None:
            return scheme == self.scheme and self.column_order is column_order
        return scheme == self.scheme and torch.equal(self.column_order, column_order)


class Loader:
    """`length` is the most positions that will be run."""

    def __init__(self, checkpoint: Checkpoint, holding: Holding, backend: Backend, length: int) -> None:
        self._checkpoint, self._holding, self._backend, self._length = checkpoint, holding, backend, length
        self._spec, self._model = checkpoint.spec, checkpoint.model
        self._tables: dict[Rope, tuple[Tensor, Tensor]] = {}
        orders = self._qkv_orders()
        self._layers = [
            [self._plan(each.qkv, orders), *map(self._plan, ([each.attention_output], each.up, [each.down]))]
            for each in self._model.layers
        ]
        (self._head,) = self._plan([self._model.head])

    def _qkv_orders(self) -> list[Tensor]:
        """For the first of the stored parts: what makes their rows all q, then k, then v, rotated by halves."""
        spec = self._spec
        if spec.names.qkv_by_head:
            return [torch.arange(3 * spec.heads * spec.head_dim).view(spec.heads, 3, -1).transpose(0, 1).flatten()]
        if spec.names.adjacent_pairs:
            return [halves_order(heads, spec.head_dim, spec.rope.dimensions) for heads in (spec.heads, spec.kv_heads)]
        return []

    def _plan(self, matrices: list[StoredMatrix], row_orders: list[Tensor] | None = None) -> list[Plan]:
        plans: list[Plan] = []
        orders = iter(row_orders or ())
        for matrix in matrices:
            scheme = self._holding.scheme_of(matrix, is_head=matrix is self._model.head)
            column_order = self._checkpoint.column_order(matrix, scheme)
            if not plans or not plans[-1].admits(scheme, column_order):
                plans.append(Plan(scheme, column_order))
            plans[-1].parts.append((matrix, next(orders, None)))
        return plans

    def _pack(self, plan: Plan, threads: Executor | None) -> dict[str, Tensor]:
        matrices = ((self._checkpoint.matrix(part, plan.scheme, threads), order) for part, order in plan.parts)
        matrix = join_rows([each if order is None else each.take_rows(order) for each, order in matrices])
        return self._backend.pack(matrix)

    def _check_embedding(self) -> None:
        if self._model.embedding is not self._model.head.weight:
            self._checkpoint.values(self._model.embedding)

    def pack_matrices(self, threads: Executor, progress: Progress) -> Iterator[tuple[str, dict[str, Tensor]]]:
        self._check_embedding()
        # The largest first, while nothing else is held.
        plans = [self._head, *(plan for layer in self._layers for fused in layer for plan in fused)]
        done, total = 0, sum(plan.stored_bytes for plan in plans)
        task = "Quantizing" if self._holding.scheme.is_quantized and not self._holding.as_stored else "Loading"
        for plan in plans:
            progress(task, done, total)
            yield plan.name, self._pack(plan, threads)
            release_heap()
            done += plan.stored_bytes
        progress(task, done, total)

    def _vector(self, tensor: StoredTensor) -> Tensor:
        return self._checkpoint.values(tensor).to(self._backend.device, torch.float32, copy=True)

    def _norm(self, stored: StoredNorm) -> Norm:
        weight, bias = self._vector(stored[0]), self._vector(stored[1]) if stored[1] else None
        return Norm(weight + 1 if self._spec.names.norms_from_zero else weight, bias)

    def _linear(self, plan: Plan, packed: Packed | None) -> Linear:
        def bias_of(part: StoredMatrix, order: Tensor | None) -> Tensor:
            values = self._vector(part.bias) if part.bias else torch.zeros(part.rows, device=self._backend.device)
            return values if order is None else values[order]

        parts = [part for part, _ in plan.parts]
        scales = [float(self._checkpoint.scales(part.input_scale)) for part in parts if part.input_scale]
        # The parts share their input, so the largest scale serves them all. Only FP8's are of use to FP8.
        is_static = len(scales) == len(parts) and all(part.scheme.is_fp8 for part in parts)
        return Linear(
            plan.scheme,
            sum(part.rows for part in parts),
            parts[0].columns,
            self._pack(plan, None) if packed is None else packed[plan.name],
            torch.cat([bias_of(*each) for each in plan.parts]) if any(part.bias for part in parts) else None,
            max(scales) if is_static else None,
            self._checkpoint.inventory.quantization.input_ceiling,
        )

    def _attention(self, index: int, head_norms: list[Norm]) -> Attention:
        def by_head(tensor: StoredTensor | None) -> Tensor | None:
            return self._checkpoint.scales(tensor).expand(spec.kv_heads).contiguous().to(device) if tensor else None

        spec, device, scales = self._spec, self._backend.device, self._model.layers[index].scales
        if scales.query:
            self._checkpoint.scales(scales.query)  # only to check it: queries are never held in FP8
        is_windowed = index in spec.windowed_layers
        rope = spec.window_rope if is_windowed and spec.window_rope else spec.rope
        if rope not in self._tables:
            cos, sin = rotary_tables(rope, self._length)
            self._tables[rope] = cos.to(device), sin.to(device)
        query_norm, key_norm = head_norms or (None, None)
        return Attention(
            index,
            *self._tables[rope],
            scale=spec.score_scale or spec.head_dim**-0.5,
            window=spec.window if is_windowed else None,
            query_norm=query_norm,
            key_norm=key_norm,
            key_scales=by_head(scales.key),
            value_scales=by_head(scales.value),
        )

    def layer(self, index: int, packed: Packed | None = None) -> Layer:
        """Without `packed`, its matrices are read now."""

        def fused(linears: list[Linear]) -> Fused:
            return linears[0] if len(linears) == 1 else tuple(linears)

        names = self._spec.names
        norms = {name: self._norm(stored) for name, stored in self._model.layers[index].norms.items()}
        qkv, (output,), up, (down,) = ([self._linear(plan, packed) for plan in plans] for plans in self._layers[index])
        after_attention, after_mlp = [norms[name] for name in names.result_norms] or (None, None)
        return Layer(
            attention_norm=norms[names.attention_norm],
            qkv=fused(qkv),
            attention=self._attention(index, [norms[name] for name in names.head_norms]),
            attention_output=output,
            mlp_norm=norms[names.mlp_norm],
            up=fused(up),
            down=down,
            attention_result_norm=after_attention,
            mlp_result_norm=after_mlp,
        )

    def assemble(self, packed: Packed) -> Weights:
        layers = [self.layer(index, packed) for index in range(self._spec.layers)]
        final_norm, head = self._norm(self._model.final_norm), self._linear(self._head, packed)
        return Weights(self._checkpoint.mapped(self._model.embedding), layers, final_norm, head)
