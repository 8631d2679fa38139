"""Builds the decoder's weights from a checkpoint, strictly, holding one source tensor at a time."""

import math
import mmap
import re
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from llama_wizard import checkpoint
from llama_wizard.architecture import ModelSpec
from llama_wizard.checkpoint import FETCH_AGAIN, StoredTensor
from llama_wizard.errors import BadInputError
from llama_wizard.hub import Progress
from llama_wizard.providers.reference.decoder import Layer, Linear, Norm, Weights
from llama_wizard.providers.reference.kernels.choose import Choice
from llama_wizard.providers.reference.pages import untouched
from llama_wizard.providers.reference.quantize import DTYPES, join_rows, peak_of, quantize
from llama_wizard.schemes import Scheme

# Older checkpoints store these, though they follow from the config.
_DERIVED = re.compile(r"\.(rotary_emb\.inv_freq|attention\.bias|attention\.masked_bias)$")

Packed = dict[str, dict[str, Tensor]]  # each matrix's arrays, by its name


@dataclass(frozen=True)
class _MatrixPlan:
    name: str
    scheme: Scheme
    parts: list[StoredTensor]
    biases: list[StoredTensor]
    row_order: Tensor | None = None


_NormPlan = tuple[StoredTensor, StoredTensor | None]


def _dtype(tensor: StoredTensor) -> torch.dtype:
    return DTYPES[checkpoint.FLOAT_FORMATS[tensor.dtype]]


def _require_finite(values: Tensor, tensor: StoredTensor, scheme: Scheme | None = None) -> None:
    peak = peak_of(values)
    if not math.isfinite(peak):
        raise BadInputError(f"In {tensor.file}, {tensor.name} holds NaN or infinity.", FETCH_AGAIN)
    if scheme and scheme.format == "fp16" and peak > torch.finfo(torch.float16).max:
        raise BadInputError(f"{tensor.name} holds {peak:g}, too large for fp16.", "Use `--quantization bf16`.")


def _read(tensor: StoredTensor, scheme: Scheme | None = None) -> Tensor:
    # Read, not mapped, and into pages of its own: neither the file nor the heap keeps it resident.
    raw = untouched((tensor.size,), torch.uint8, huge=True)
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        if file.readinto(raw.numpy().data) != tensor.size:
            raise BadInputError(f"{tensor.file} was cut short while {tensor.name} was read.", FETCH_AGAIN)
    values = raw.view(_dtype(tensor)).view(tensor.shape)
    _require_finite(values, tensor, scheme)
    return values


def _map(tensor: StoredTensor) -> Tensor:
    if tensor.offset % _dtype(tensor).itemsize:
        return _read(tensor)
    skipped = tensor.offset % mmap.ALLOCATIONGRANULARITY
    with tensor.file.open("rb") as file:
        pages = mmap.mmap(file.fileno(), skipped + tensor.size, access=mmap.ACCESS_COPY, offset=tensor.offset - skipped)
    return torch.frombuffer(pages, dtype=_dtype(tensor), offset=skipped).view(tensor.shape)


class Loader:
    """Checks every name and shape on construction, before any weight is read."""

    def __init__(self, folder: Path, spec: ModelSpec, stored: dict[str, StoredTensor], choice: Choice) -> None:
        self._folder, self._spec, self._choice = folder, spec, choice
        self._unclaimed = dict(stored)
        names = spec.names
        self._embedding = self._claim(f"{names.embedding}.weight", spec.vocab_size, spec.hidden_size)
        self._layers = [self._plan_layer(f"{names.layer}.{index}") for index in range(spec.layers)]
        self._final_norm = self._plan_norm(names.final_norm)
        # A head in the file wins over a config that says it is tied.
        head = next((name for name in names.heads if f"{name}.weight" in stored), None)
        if head is None and spec.tied_head:
            self._head = _MatrixPlan("head", choice.head, [self._embedding], [])
        else:
            weight = self._claim(f"{head or names.heads[0]}.weight", spec.vocab_size, spec.hidden_size)
            self._head = _MatrixPlan("head", choice.head, [weight], [])
        for name, tensor in self._unclaimed.items():
            if not _DERIVED.search(name):
                raise BadInputError(
                    f"{tensor.file} holds {name}, which the model in config.json has no place for.",
                    "Ignoring it could give wrong answers. Check that the config belongs to these weights.",
                )

    def _claim(self, name: str, *shape: int) -> StoredTensor:
        tensor = self._unclaimed.pop(name, None)
        if tensor is None:
            raise BadInputError(f"The checkpoint in {self._folder} has no tensor {name}.", FETCH_AGAIN)
        if tensor.dtype not in checkpoint.FLOAT_FORMATS:
            raise BadInputError(
                f"In {tensor.file}, {name} is {tensor.dtype}; this version reads BF16, F16 and F32.",
                "Use the original model: it is quantized as it loads.",
            )
        if tensor.shape != shape:
            raise BadInputError(
                f"In {tensor.file}, {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}.",
                "Check that the config belongs to these weights.",
            )
        return tensor

    def _plan_norm(self, name: str) -> _NormPlan:
        size, has_bias = self._spec.hidden_size, self._spec.norm == "layer"
        return self._claim(f"{name}.weight", size), self._claim(f"{name}.bias", size) if has_bias else None

    def _plan_layer(self, prefix: str) -> tuple[list[_NormPlan], list[_MatrixPlan]]:
        spec, names = self._spec, self._spec.names

        def plan(
            modules: tuple[str, ...],
            rows: list[int],
            columns: int,
            has_bias: bool,
            order: Tensor | None = None,
        ) -> _MatrixPlan:
            sizes = list(zip(modules, rows if len(modules) > 1 else [sum(rows)], strict=True))
            parts = [self._claim(f"{prefix}.{module}.weight", count, columns) for module, count in sizes]
            biases = [self._claim(f"{prefix}.{module}.bias", count) for module, count in sizes if has_bias]
            return _MatrixPlan(f"{prefix}.{modules[0]}", self._choice.scheme, parts, biases, order)

        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        order = None
        if names.qkv_by_head:
            order = torch.arange(3 * queries).view(spec.heads, 3, spec.head_dim).transpose(0, 1).flatten()
        norms = [self._plan_norm(f"{prefix}.{name}") for name in (names.attention_norm, names.mlp_norm)]
        return norms, [
            plan(names.qkv, [queries, keys, keys], spec.hidden_size, spec.attention_bias, order),
            plan((names.attention_output,), [spec.hidden_size], queries, spec.attention_bias),
            plan(names.up, [spec.intermediate_size] * (1 + spec.gated), spec.hidden_size, spec.mlp_bias),
            plan((names.down,), [spec.hidden_size], spec.intermediate_size, spec.mlp_bias),
        ]

    def pack_matrices(self, threads: Executor, progress: Progress) -> Iterator[tuple[str, dict[str, Tensor]]]:
        if self._embedding not in self._head.parts:
            _read(self._embedding)  # only to check it
        # The largest first, while nothing else is held.
        plans = [self._head, *(plan for _, matrices in self._layers for plan in matrices)]
        done, total = 0, sum(part.size for plan in plans for part in plan.parts)
        task = "Quantizing" if self._choice.scheme.is_quantized else "Loading"
        for plan in plans:
            progress(task, done, total)
            matrix = join_rows([quantize(_read(part, plan.scheme), plan.scheme, threads) for part in plan.parts])
            if plan.row_order is not None:
                matrix = matrix.take_rows(plan.row_order)
            yield plan.name, self._choice.backend.pack(matrix)
            done += sum(part.size for part in plan.parts)
        progress(task, done, total)

    def assemble(self, packed: Packed) -> Weights:
        def vector(tensor: StoredTensor) -> Tensor:
            return _read(tensor).to(self._choice.backend.device, torch.float32, copy=True)

        def norm(plan: _NormPlan) -> Norm:
            return Norm(vector(plan[0]), vector(plan[1]) if plan[1] else None)

        def linear(plan: _MatrixPlan) -> Linear:
            bias = torch.cat([vector(part) for part in plan.biases]) if plan.biases else None
            if bias is not None and plan.row_order is not None:
                bias = bias[plan.row_order]
            rows = sum(part.shape[0] for part in plan.parts)
            return Linear(plan.scheme, rows, plan.parts[0].shape[1], packed[plan.name], bias)

        layers = [
            Layer(norm(first), linear(qkv), linear(output), norm(second), linear(up), linear(down))
            for (first, second), (qkv, output, up, down) in self._layers
        ]
        return Weights(_map(self._embedding), layers, norm(self._final_norm), linear(self._head))
