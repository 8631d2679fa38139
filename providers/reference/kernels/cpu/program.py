"""A list of operations that C runs in a single call, with a buffer for each one's result.

A split model's program comes back to Python for each collective between its ranks.
"""

import ctypes
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from llama_wizard.providers.reference.kernels.cpu import library, matrices, structs
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.host_memory import zeroed
from llama_wizard.providers.reference.model.weights import Collective, Linear

Rows = npt.NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Value:
    """Rows that exist only when the program runs."""

    width: int
    selected: bool = False  # there is one for each of the batch's output rows, not for each token


@dataclass(frozen=True)
class Instruction:
    kind: str  # one of structs.KINDS, or "collective"
    input: Value
    output: Value
    fields: dict[str, Any] = field(default_factory=dict)  # of its part of a structs.Op, nested as the structs are
    other: Value | None = None
    residual: Value | None = None
    collective: Collective | None = None

    @property
    def values(self) -> list[Value]:
        return list(dict.fromkeys(each for each in (self.input, self.other, self.residual, self.output) if each))


def matrix_fields(layer: Linear) -> dict[str, Any]:
    return {**matrices.matrix_fields(layer.scheme, layer.columns, layer.arrays), "bias": layer.bias}


def matmul(x: Value, layer: Linear, residual: Value | None = None) -> Instruction:
    return Instruction("matmul", x, Value(layer.rows, x.selected), {"matrix": matrix_fields(layer)}, residual=residual)


def _fill(struct: ctypes.Structure, fields: dict[str, Any], kept: list[np.ndarray]) -> None:
    """Adds to `kept` each array that the struct now points into."""
    for name, value in fields.items():
        getattr(struct, name)  # ctypes would take an unknown name for a new attribute
        if isinstance(value, dict):
            _fill(getattr(struct, name), value, kept)
        elif value is None or isinstance(value, int | float):
            setattr(struct, name, value)
        else:
            array = np.asarray(value)
            assert array.flags.c_contiguous
            kept.append(array)
            setattr(struct, name, array.ctypes.data)


def _encode(step: Instruction, buffers: dict[Value, Rows], kept: list[np.ndarray]) -> structs.Op:
    op = structs.Op(structs.KINDS.index(step.kind), step.output.selected)
    op.in_width, op.out_width = step.input.width, step.output.width
    op.other_width = step.other.width if step.other else 0
    rows = {"input": step.input, "other": step.other, "residual": step.residual, "output": step.output}
    _fill(op, {name: buffers[value] for name, value in rows.items() if value} | step.fields, kept)
    return op


def _assign_buffers(steps: list[Instruction], max_tokens: int) -> dict[Value, Rows]:
    """Gives every value a buffer, reusing those whose last reader has run."""
    last_use = {value: index for index, step in enumerate(steps) for value in step.values}
    results = {step.output for step in steps}
    # Inputs are written before the first step, so none may get a buffer that an earlier step uses.
    buffers = {value: zeroed((max_tokens, value.width), np.float32) for value in last_use if value not in results}
    spare: dict[int, list[Rows]] = defaultdict(list)
    for index, step in enumerate(steps):
        free = spare[step.output.width]
        buffers[step.output] = free.pop() if free else zeroed((max_tokens, step.output.width), np.float32)
        for value in step.values:
            if last_use[value] == index:
                spare[value.width].append(buffers[value])
    return buffers


def run_alone(isa: str, threads: int, step: Instruction, inputs: dict[Value, Rows]) -> Rows:
    """One operation that keeps no state, outside any program."""
    result = np.empty((len(inputs[step.input]), step.output.width), np.float32)
    kept: list[np.ndarray] = []
    op = _encode(step, {**inputs, step.output: result}, kept)
    library.run(isa, threads, (structs.Op * 1)(op), structs.BatchView(tokens=len(result)))
    return result


def multiply(isa: str, threads: int, x: Rows, layer: Linear) -> Rows:
    step = matmul(Value(layer.columns), layer)
    return run_alone(isa, threads, step, {step.input: x})


def _padded(tables: list[list[int]], width: int) -> list[int]:
    return [block for table in tables for block in table + [0] * (width - len(table))]


def view_of(batch: Batch) -> structs.BatchView:
    """Its attribute `arrays` keeps alive what it points into."""
    width = max(max(len(span.blocks), len(span.window_table)) for span in batch.spans)
    lists = {
        "positions": batch.positions,
        "slots": batch.slots,
        "starts": batch.starts,
        "tables": _padded([span.blocks for span in batch.spans], width),
        "output_rows": batch.output_rows,
        "window_slots": batch.window_slots,
        "window_tables": _padded([span.window_table for span in batch.spans], width),
        "state_slots": [-1 if span.state_slot is None else span.state_slot for span in batch.spans],
        "write_starts": [0, *itertools.accumulate(len(span.state_writes) for span in batch.spans)],
        "writes": [number for span in batch.spans for write in span.state_writes for number in write],
    }
    view = structs.BatchView(len(batch.tokens), len(batch.output_rows), len(batch.spans), width)
    view.arrays = []
    _fill(view, {name: np.array(values, dtype=np.int32) for name, values in lists.items()}, view.arrays)
    return view


class Program:
    """Reads `input`, the first step's, and leaves `output`, the last step's."""

    def __init__(self, steps: list[Instruction], max_tokens: int) -> None:
        self.buffers = _assign_buffers(steps, max_tokens)
        self.input, self.output = self.buffers[steps[0].input], self.buffers[steps[-1].output]
        self.arrays: list[np.ndarray] = []  # everything that C points into
        # Each run of operations in C, with the collective that follows it.
        self._stretches: list[tuple[ctypes.Array[structs.Op], Instruction | None]] = []
        ops: list[structs.Op] = []
        for step in (*steps, None):
            if step and not step.collective:
                ops.append(_encode(step, self.buffers, self.arrays))
            else:
                self._stretches.append(((structs.Op * len(ops))(*ops), step))
                ops = []

    def _communicate(self, step: Instruction, batch: Batch) -> None:
        import torch  # collectives are torch.distributed's, and a model that is not split never loads it

        assert step.collective is not None
        rows = len(batch.output_rows if step.input.selected else batch.tokens)
        combined = step.collective(torch.from_numpy(self.buffers[step.input][:rows])).numpy()
        residual = self.buffers[step.residual][:rows] if step.residual else 0
        np.add(combined, residual, out=self.buffers[step.output][:rows])

    def run(self, isa: str, threads: int, batch: Batch) -> None:
        if len(batch.tokens) > len(self.input):
            raise ValueError(f"{len(batch.tokens)} tokens exceed the program's {len(self.input)} rows.")
        view = view_of(batch)
        for ops, collective in self._stretches:
            library.run(isa, threads, ops, view)
            if collective:
                self._communicate(collective, batch)
