"""Records the decoder's operations once, as a program that C runs in a single call.

A split model's program comes back to Python for each exchange between its ranks.
"""

import ctypes
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from llama_wizard.memory import round_up
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.kernels.interface import Model
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.decoder import Attention, Exchange, Linear, Norm
from llama_wizard.providers.reference.model.pages import untouched


@dataclass(frozen=True, eq=False)
class Value:
    """Rows that exist only when the program runs."""

    width: int
    selected: bool = False


Step = dict[str, Value | Tensor | float | None]  # the fields of one library.Op


@dataclass(frozen=True)
class Pause:
    exchange: Exchange
    selected: bool
    source: Tensor
    result: Tensor
    residual: Tensor | None

    def run(self, batch: Batch) -> None:
        rows = len(batch.output_rows if self.selected else batch.tokens)
        residual = 0 if self.residual is None else self.residual.numpy()[:rows]
        np.add(self.exchange(self.source[:rows]).numpy(), residual, out=self.result.numpy()[:rows])


def matmul_fields(layer: Linear) -> Step:
    return {
        "weight": layer.arrays["codes"],
        "scales": layer.arrays.get("scales"),
        "zeros": layer.arrays.get("zeros"),
        "column_order": layer.arrays.get("column_order"),
        "bias": layer.bias,
        "format": library.FORMATS.index(layer.scheme.format),
        "group": layer.scheme.columns_per_scale(round_up(layer.columns, library.COLUMN_MULTIPLE)),
    }


def make_step(kind: str, source: Value, result: Value, fields: Step) -> Step:
    widths: Step = {"in_width": source.width, "out_width": result.width, "selected": result.selected}
    return {"kind": library.KINDS.index(kind), "input": source, "output": result, **widths, **fields}


class Recorder:
    """The decoder's `Ops`, writing steps down in place of running them."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.steps: list[Step] = []
        self.exchanges: dict[int, Exchange] = {}  # by the number of their step

    def _record(self, kind: str, source: Value, width: int, fields: Step) -> Value:
        result = Value(width, source.selected or kind == "select")
        self.steps.append(make_step(kind, source, result, fields))
        return result

    def norm(self, x: Value, norm: Norm, residual: Value | None = None) -> Value:
        spec = self.model.spec
        settings: Step = {"epsilon": spec.norm_epsilon, "centred": spec.norm == "layer", "residual": residual}
        return self._record("norm", x, x.width, {"weight": norm.weight, "bias": norm.bias, **settings})

    def linear(self, x: Value, layer: Linear, residual: Value | None = None) -> Value:
        return self._record("matmul", x, layer.rows, {**matmul_fields(layer), "residual": residual})

    def join(self, left: Value, right: Value) -> Value:
        return self._record("join", left, left.width + right.width, {"right": right})

    def activate(self, x: Value) -> Value:
        spec = self.model.spec
        activation = library.ACTIVATIONS.index(spec.activation)
        return self._record("activate", x, spec.intermediate_size, {"activation": activation})

    def attend(self, qkv: Value, attention: Attention) -> Value:
        model, spec = self.model, self.model.spec
        fields: Step = {
            "format": library.FORMATS.index(model.cache.format),
            "keys": model.cache.keys[attention.index],
            "values": model.cache.values[attention.index],
            "cos": attention.cos,
            "sin": attention.sin,
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "rotary_dim": 2 * attention.cos.shape[1],
            "window": attention.window or 0,
            "score_scale": attention.scale,
            "epsilon": spec.norm_epsilon,
            "query_norm": attention.query_norm.weight if attention.query_norm else None,
            "key_norm": attention.key_norm.weight if attention.key_norm else None,
        }
        if model.cache.format == "e4m3":
            fields |= {"key_scales": attention.key_scales, "value_scales": attention.value_scales}
        return self._record("attend", qkv, spec.heads * spec.head_dim, fields)

    def select(self, x: Value) -> Value:
        return self._record("select", x, x.width, {})

    def exchange(self, x: Value, exchange: Exchange, residual: Value | None = None) -> Value:
        result = Value(exchange.width, x.selected)
        self.exchanges[len(self.steps)] = exchange
        self.steps.append({"selected": x.selected, "input": x, "output": result, "residual": residual})
        return result


def _assign_buffers(steps: list[Step], max_tokens: int) -> dict[Value, Tensor]:
    """Gives every value a buffer, reusing those whose last reader has run."""
    values = [dict.fromkeys(field for field in step.values() if isinstance(field, Value)) for step in steps]
    last_use = {value: index for index, used in enumerate(values) for value in used}
    buffers: dict[Value, Tensor] = {}
    spare: dict[int, list[Tensor]] = defaultdict(list)
    for index, used in enumerate(values):
        for value in used:
            if value not in buffers:
                free = spare[value.width]
                buffers[value] = free.pop() if free else untouched((max_tokens, value.width), torch.float32)
        for value in used:
            if last_use[value] == index:
                spare[value.width].append(buffers[value])
    return buffers


def multiply(isa: str, threads: int, x: Tensor, layer: Linear) -> Tensor:
    """One product, outside any program."""
    x, result, ops = x.contiguous(), torch.empty(len(x), layer.rows, dtype=torch.float32), (library.Op * 1)()
    step = make_step("matmul", Value(layer.columns), Value(layer.rows), matmul_fields(layer))
    for name, field in (step | {"input": x, "output": result}).items():
        setattr(ops[0], name, field.data_ptr() if isinstance(field, Tensor) else field)
    library.run(isa, threads, ops, library.BatchView(tokens=len(x)))
    return result


class Program:
    """Reads the first step's input and leaves the last step's output."""

    def __init__(self, steps: list[Step], max_tokens: int, exchanges: dict[int, Exchange] | None = None) -> None:
        buffers, exchanges = _assign_buffers(steps, max_tokens), exchanges or {}
        self.tensors: list[Tensor] = []  # everything that C points into
        ops = (library.Op * len(steps))()
        for op, step in zip(ops, steps, strict=True):
            for name, field in step.items():
                tensor = buffers[field] if isinstance(field, Value) else field
                if isinstance(tensor, Tensor):
                    assert tensor.is_contiguous()
                    self.tensors.append(tensor)
                setattr(op, name, tensor.data_ptr() if isinstance(tensor, Tensor) else tensor)

        def buffer(index: int, name: str) -> Tensor:
            value = steps[index][name]
            assert isinstance(value, Value)
            return buffers[value]

        def pause(at: int) -> Pause:
            residual = buffer(at, "residual") if steps[at]["residual"] else None
            selected = bool(steps[at]["selected"])
            return Pause(exchanges[at], selected, buffer(at, "input"), buffer(at, "output"), residual)

        self.input, self.output = buffer(0, "input"), buffer(-1, "output")
        self._stretches: list[tuple[ctypes.Array[library.Op], Pause | None]] = [
            ((library.Op * (end - start))(*ops[start:end]), pause(end) if end in exchanges else None)
            for start, end in zip([0, *(at + 1 for at in exchanges)], [*exchanges, len(steps)], strict=True)
        ]

    def run(self, isa: str, threads: int, batch: Batch) -> None:
        if len(batch.tokens) > len(self.input):
            raise ValueError(f"{len(batch.tokens)} tokens exceed the program's {len(self.input)} rows.")
        width = max(len(span.blocks) for span in batch.spans)
        tables = [block for span in batch.spans for block in span.blocks + [0] * (width - len(span.blocks))]
        lists = (batch.positions, batch.slots, batch.starts, tables, batch.output_rows)
        arrays = [np.array(values, dtype=np.int32) for values in lists]
        sizes = (len(batch.tokens), len(batch.output_rows), len(batch.spans), width)
        view = library.BatchView(*sizes, *(array.ctypes.data for array in arrays))
        for ops, pause in self._stretches:
            library.run(isa, threads, ops, view)
            if pause:
                pause.run(batch)
