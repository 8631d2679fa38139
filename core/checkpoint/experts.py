"""Recognises how a layer's experts are stored: a module for each, or fused in tensors of three dimensions."""

from dataclasses import dataclass, replace

from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.checkpoint.claims import Claims
from llama_wizard.checkpoint.matrices import StoredMatrix, claim_matrix, is_stored
from llama_wizard.checkpoint.quantization import QuantizationConfig
from llama_wizard.checkpoint.stored import FLOAT_FORMATS
from llama_wizard.schemes import Scheme


@dataclass(frozen=True)
class StoredExperts:
    """One product of every expert. For the first product, each has a gate and an up matrix, or one that holds both."""

    each: list[list[StoredMatrix]]
    interleaved: bool = False  # in a matrix that holds both, their rows alternate

    @property
    def matrices(self) -> list[StoredMatrix]:
        return [matrix for matrices in self.each for matrix in matrices]


def _spelling(claims: Claims, name: str) -> str | None:
    return next((each for each in (name, f"{name}.weight") if each in claims), None)


def _claim_fused(claims: Claims, name: str, rows: int, columns: int, spec: ExpertsSpec) -> list[list[StoredMatrix]]:
    shape = (columns, rows) if spec.fused_by_column else (rows, columns)
    weight = claims.take(_spelling(claims, name) or name, (spec.count, *shape))
    bias = claims.take(f"{name}_bias", (spec.count, rows)) if spec.has_bias else None
    first = StoredMatrix(
        name=name,
        rows=rows,
        columns=columns,
        packing="plain",
        scheme=Scheme(FLOAT_FORMATS[weight.dtype]),
        weight=weight,
        by_column=spec.fused_by_column,
    )
    return [
        [replace(first, name=f"{name}.{expert}", weight=weight.entry(expert), bias=bias and bias.entry(expert))]
        for expert in range(spec.count)
    ]


def claim_experts(
    claims: Claims, layer: str, spec: ExpertsSpec, hidden: int, config: QuantizationConfig
) -> dict[str, StoredExperts]:
    """By role."""
    gate, up, down = spec.each

    def each(names: tuple[str, ...], rows: int, columns: int) -> StoredExperts:
        modules = [f"{layer}.{spec.module}.{expert}" for expert in range(spec.count)]
        return StoredExperts(
            [
                [claim_matrix(claims, f"{module}.{name}", rows, columns, config, spec.has_bias) for name in names]
                for module in modules
            ]
        )

    fused = next((names for names in spec.fused if _spelling(claims, f"{layer}.{names[0]}")), None)
    if fused is None or is_stored(claims, f"{layer}.{spec.module}.0.{gate}"):
        return {"experts_up": each((gate, up), spec.width, hidden), "experts_down": each((down,), hidden, spec.width)}
    ups = _claim_fused(claims, f"{layer}.{fused[0]}", 2 * spec.width, hidden, spec)
    downs = _claim_fused(claims, f"{layer}.{fused[1]}", hidden, spec.width, spec)
    return {"experts_up": StoredExperts(ups, spec.fused_interleaved), "experts_down": StoredExperts(downs)}
