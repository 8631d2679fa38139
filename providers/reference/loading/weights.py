"""Reads a checkpoint's weights into a back end's form, part by part, holding little else at any time."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.architecture.parts import ExpertsPart, MatrixPart, NormPart, Part, RowOrder
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, StoredTensor
from llama_wizard.footprint import EXPERT_ROW_MULTIPLE
from llama_wizard.hub import Progress, ignore_progress
from llama_wizard.inventory.contents import StoredSchemePolicy
from llama_wizard.inventory.experts import StoredExperts
from llama_wizard.inventory.placement import StoredLayer, StoredNorm
from llama_wizard.providers.reference.formats import gguf
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.model.host_memory import release_heap
from llama_wizard.providers.reference.model.matrix import Matrix, join_rows
from llama_wizard.providers.reference.model.weights import Array, Entry, Stage, entry_name, table_names
from llama_wizard.schemes import Scheme


@dataclass(frozen=True)
class Joined:
    """Stored matrices that become one, each with the rows to take from it, or None for all in their own order."""

    scheme: Scheme
    column_order: Tensor | None
    parts: list[tuple[StoredMatrix, Tensor | None]] = field(default_factory=list)
    columns: range | None = None  # if set, only these are taken

    def admits(self, scheme: Scheme, column_order: Tensor | None) -> bool:
        if self.column_order is None or column_order is None:
            return scheme == self.scheme and self.column_order is column_order
        return scheme == self.scheme and torch.equal(self.column_order, column_order)


def _indices(order: RowOrder | None) -> Tensor | None:
    return None if order is None else torch.tensor([row for rows in order for row in rows])


class Loader:
    """Gives the entries that `model.weights.assemble` puts together."""

    def __init__(
        self, checkpoint: Checkpoint, policy: StoredSchemePolicy, backend: Backend, threads: Executor | None
    ) -> None:
        self._checkpoint, self._policy, self._backend, self._threads = checkpoint, policy, backend, threads
        self._spec, self._model = checkpoint.spec, checkpoint.model

    def entries(self, stage: Stage, progress: Progress = ignore_progress) -> Iterator[tuple[str, Entry]]:
        model = self._model
        task = "Quantizing" if self._policy.scheme.is_quantized and not self._policy.as_stored else "Loading"
        sizes = {index: sum(matrix.weight.size for matrix in model.layers[index].matrices) for index in stage.layers}
        done = model.head.weight.size if stage.has_head else 0
        total = done + sum(sizes.values())
        progress(task, 0, total)
        # The largest first, while nothing else is held.
        for name in table_names(self._spec, stage):
            yield entry_name(None, name), self._table(getattr(model, name))
        if stage.has_head:
            scheme = self._policy.scheme_of(model.head, self._policy.head)
            head = Joined(scheme, self._checkpoint.column_order(model.head, scheme), [(model.head, None)])
            yield entry_name(None, "head"), self._linear("head", self._cut("head", [head])[0])
        yield from self._layer(None, self._spec.outer_parts, model.outer)
        for index in stage.layers:
            progress(task, done, total)
            yield from self._layer(index, self._spec.layer_parts[index], model.layers[index])
            done += sizes[index]
        progress(task, done, total)

    def _layer(self, index: int | None, parts: list[Part], stored: StoredLayer) -> Iterator[tuple[str, Entry]]:
        for part in parts:
            if isinstance(part, NormPart):
                yield entry_name(index, part.role), self._norm(part, stored.norms[part.role])
            elif isinstance(part, MatrixPart):
                pieces = self._cut(part.role, self._join(part, stored.linears[part.role], index or 0))
                for number, joined in enumerate(pieces):
                    yield entry_name(index, part.role, number), self._linear(part.role, joined)
            elif isinstance(part, ExpertsPart):
                wanted = self._policy.scheme_for(part, index or 0, len(self._spec.layers))
                yield entry_name(index, part.role), self._experts(part, stored.experts[part.role], wanted)
            release_heap()
        vectors = {role: self._checkpoint.values(tensor) for role, tensor in stored.vectors.items()}
        if "taps" in vectors:  # stored as [channel, 1, tap]
            vectors["taps"] = vectors["taps"][:, 0].t()
        if index is not None and isinstance(attention := self._spec.layers[index].mixer, AttentionSpec):
            vectors |= self._cache_scales(stored, attention)
        yield entry_name(index, "vectors"), Entry({role: self._upload(each) for role, each in vectors.items()})

    def _upload(self, values: Tensor) -> Array:
        return self._backend.upload(values.to(torch.float32, copy=True).contiguous().numpy())

    def _table(self, tensor: StoredTensor) -> Entry:
        if tensor.dtype not in FLOAT_FORMATS and tensor.name not in self._checkpoint.adapted:
            return Entry({"table": gguf.read_table(tensor)}, {"type": tensor.dtype})
        return Entry({"table": self._backend.keep_table(self._checkpoint.owned(tensor))})

    def _norm(self, part: NormPart, stored: StoredNorm) -> Entry:
        weight, bias = stored
        from_zero = self._spec.norms_from_zero if part.from_zero is None else part.from_zero
        arrays = {"weight": (self._checkpoint.values(weight).float() + float(from_zero)) * part.factor}
        arrays |= {"bias": self._checkpoint.values(bias)} if bias else {}
        return Entry({name: self._upload(values) for name, values in arrays.items()})

    def _cache_scales(self, stored: StoredLayer, attention: AttentionSpec) -> dict[str, Tensor]:
        if (scales := stored.scales) is None:
            return {}
        if scales.query:
            self._checkpoint.scales(scales.query)  # only to check it: queries are never held in FP8
        tensors = {"key_scales": scales.key, "value_scales": scales.value}
        return {
            role: self._checkpoint.scales(each).expand(attention.kv_heads) for role, each in tensors.items() if each
        }

    def _join(self, part: MatrixPart, matrices: list[StoredMatrix], layer: int) -> list[Joined]:
        pieces: list[Joined] = []
        for module, matrix in zip(part.modules, matrices, strict=True):
            wanted = self._policy.scheme_for(part, layer, len(self._spec.layers), module)
            scheme = self._policy.scheme_of(matrix, wanted)
            column_order = self._checkpoint.column_order(matrix, scheme)
            if not pieces or not pieces[-1].admits(scheme, column_order):
                pieces.append(Joined(scheme, column_order))
            pieces[-1].parts.append((matrix, _indices(module.row_order)))
        return pieces

    def _cut(self, role: str, pieces: list[Joined]) -> list[Joined]:
        """A rank of a split model keeps only its slice."""
        return pieces

    def _read(self, stored: StoredMatrix, joined: Joined, rows: Tensor | None) -> Matrix:
        matrix = self._checkpoint.matrix(stored, joined.scheme, self._threads)
        return matrix if rows is None else matrix.take_rows(rows)

    def _bias(self, stored: StoredMatrix, rows: Tensor | slice | None) -> Tensor:
        values = self._checkpoint.values(stored.bias).float() if stored.bias else torch.zeros(stored.rows)
        return values if rows is None else values[rows]

    def _entry(self, matrix: Matrix, stored: list[StoredMatrix], bias: Tensor | None) -> Entry:
        tensors = dict.fromkeys(each.input_scale for each in stored if each.input_scale)
        scales = [float(self._checkpoint.scales(tensor).max()) for tensor in tensors]
        # Static input scales apply only to FP8 weights. The matrices share their input, so the largest serves all.
        is_static = all(each.input_scale and each.scheme.is_fp8 for each in stored)
        facts = {
            "scheme": asdict(matrix.scheme),
            "rows": matrix.codes.shape[0],
            "columns": matrix.codes.shape[1],
            "input_scale": max(scales) if is_static else None,
            "input_ceiling": self._checkpoint.inventory.quantization.input_ceiling,
        }
        return Entry(self._backend.pack(matrix) | ({} if bias is None else {"bias": self._upload(bias)}), facts)

    def _linear(self, role: str, joined: Joined) -> Entry:
        stored = [matrix for matrix, _ in joined.parts]
        matrix = join_rows([self._read(each, joined, rows) for each, rows in joined.parts])
        has_bias = any(each.bias for each in stored)
        return self._entry(
            matrix, stored, torch.cat([self._bias(*each) for each in joined.parts]) if has_bias else None
        )

    def _experts(self, part: ExpertsPart, stored: StoredExperts, wanted: Scheme) -> Entry:
        """Stacks them: each expert's gate, then its up projection, each padded to whole panels."""
        scheme = self._policy.scheme_of_experts(stored.matrices, wanted)
        cuts = stored.row_cuts(part.matrices)
        pieces, biases = [], []
        for each in stored.matrices:
            if each.groups and self._checkpoint.column_order(each, scheme) is not None:
                fault = "puts the columns in activation order, though the config says that they are not"
                raise each.groups.refuse(fault, "Set desc_act to true in its quantization_config.")
            matrix = self._checkpoint.matrix(each, scheme, self._threads)
            pieces += [matrix.take_rows(rows).pad_rows(-part.rows % EXPERT_ROW_MULTIPLE) for rows in cuts]
            biases += [pad(self._bias(each, rows), (0, -part.rows % EXPERT_ROW_MULTIPLE)) for rows in cuts]
        has_bias = any(each.bias for each in stored.matrices)
        return self._entry(join_rows(pieces), stored.matrices, torch.cat(biases) if has_bias else None)
