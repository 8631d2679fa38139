"""Recognises how a layer's experts are stored: a module for each, or fused in tensors of three dimensions."""

from dataclasses import dataclass

from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.checkpoint.claims import Claims
from llama_wizard.checkpoint.matrices import StoredMatrix, claim_matrix, is_stored
from llama_wizard.checkpoint.quantization import QuantizationConfig
from llama_wizard.inventory.fused_experts import claim_fused, fused_weight, is_by_column

# The modules of one expert: the gate and the up projection, or one that holds both, and then the down projection.
# Exporters that split fused tensors choose these names themselves, whatever the family.
USUAL_MODULES = ("gate_proj", "up_proj", "down_proj")
MODULE_SPELLINGS: list[tuple[str, ...]] = [USUAL_MODULES, ("w1", "w3", "w2"), ("gate_up_proj", "down_proj")]


@dataclass(frozen=True)
class StoredExperts:
    """One product of every expert. For the first product, each has a gate and an up matrix, or one that holds both."""

    each: list[list[StoredMatrix]]
    interleaved: bool = False  # in a matrix that holds both, their rows alternate

    @property
    def matrices(self) -> list[StoredMatrix]:
        return [matrix for matrices in self.each for matrix in matrices]

    def row_cuts(self, count: int) -> list[slice]:
        """Where an expert's `count` matrices lie in each of its stored ones."""
        if len(self.each[0]) == count:
            return [slice(None)]
        half = self.each[0][0].rows // 2
        return [slice(0, None, 2), slice(1, None, 2)] if self.interleaved else [slice(half), slice(half, None)]


def _stackable(matrix: StoredMatrix, config: QuantizationConfig) -> StoredMatrix:
    """Experts are stacked in one matrix, which can't keep an order of columns for each of them.

    GPTQ stores `g_idx` even when the columns are in their natural order, so there the config decides.
    """
    has_groups = matrix.groups and matrix.tile[1] < matrix.columns
    is_reordered = has_groups and (config.activation_order or matrix.packing != "gptq")
    return matrix.widened() if is_reordered else matrix


def _find_fused(claims: Claims, layer: str, spec: ExpertsSpec) -> list[str] | None:
    for names in (*spec.fused, (f"{spec.module}.gate_up_proj", f"{spec.module}.down_proj")):
        stacks = [f"{layer}.{name.removesuffix('.weight')}" for name in names]
        if any(fused_weight(claims.unclaimed, stack) for stack in stacks):
            return stacks
    return None


def _find_modules(claims: Claims, first: str, spec: ExpertsSpec) -> tuple[str, ...]:
    return next((names for names in MODULE_SPELLINGS if is_stored(claims, f"{first}.{names[0]}")), spec.each)


def claim_experts(
    claims: Claims, layer: str, spec: ExpertsSpec, hidden: int, config: QuantizationConfig
) -> dict[str, StoredExperts]:
    """The two products of a layer's experts, by role."""

    def from_modules(names: tuple[str, ...], rows: int, columns: int) -> list[list[StoredMatrix]]:
        experts = [f"{layer}.{spec.module}.{expert}" for expert in range(spec.count)]
        return [
            [claim_matrix(claims, f"{expert}.{name}", rows, columns, config, spec.has_bias) for name in names]
            for expert in experts
        ]

    if stacks := _find_fused(claims, layer, spec):
        shapes = {stacks[0]: (2 * spec.width, hidden), stacks[1]: (hidden, spec.width)}
        by_column = is_by_column(claims, shapes)
        ups, downs = (
            [[matrix] for matrix in claim_fused(claims, stack, shape, by_column, spec, config)]
            for stack, shape in shapes.items()
        )
    else:
        names = _find_modules(claims, f"{layer}.{spec.module}.0", spec)
        ups = from_modules(names[:-1], 2 * spec.width // len(names[:-1]), hidden)
        downs = from_modules(names[-1:], hidden, spec.width)
    ups, downs = ([[_stackable(matrix, config) for matrix in expert] for expert in each] for each in (ups, downs))
    return {"experts_up": StoredExperts(ups, spec.fused_interleaved), "experts_down": StoredExperts(downs)}
