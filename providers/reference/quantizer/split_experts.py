"""Splits fused experts into a linear layer for each matrix, since compressed-tensors describes only those."""

from dataclasses import dataclass, replace

from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.inventory.placement import StoredLayer


@dataclass(frozen=True)
class Piece:
    """One matrix of one expert, and where it lies in a tensor that holds them all."""

    matrix: StoredMatrix  # under its new name; only that and its size are meaningful
    source: StoredMatrix
    rows: slice


def pieces_of(layer: StoredLayer, spec: ExpertsSpec) -> list[Piece]:
    """Named as llm-compressor names them. There are none if the experts have their own modules already."""
    pieces = []
    for role, names in (("experts_up", spec.each[:2]), ("experts_down", spec.each[2:])):
        experts = layer.experts[role]
        if experts.each[0][0].weight.index is None:
            return []
        for number, (source,) in enumerate(experts.each):
            for name, rows in zip(names, experts.row_cuts(len(names)), strict=True):
                module = f"{layer.name}.{spec.module}.{number}.{name}"
                pieces.append(Piece(replace(source, name=module, rows=source.rows // len(names)), source, rows))
    return pieces
