"""Which of a checkpoint's matrices are quantized, under the names that other programs know them by."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.parts import MatrixPart
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.errors import BadInputError
from llama_wizard.inventory.placement import StoredLayer
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.loading.load import Settings
from llama_wizard.providers.reference.quantizer.recipe import Recipe
from llama_wizard.providers.reference.quantizer.split_experts import Piece, pieces_of
from llama_wizard.schemes import Scheme
from llama_wizard.units import counted

_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Selection:
    """The matrices to quantize, each with its scheme, and the modules to leave."""

    chosen: dict[str, tuple[StoredMatrix, Scheme]]  # by the name or pattern that a config refers to it by
    ignored: list[str]
    kept: int  # layers that could have been quantized
    pieces: list[Piece] = field(default_factory=list)  # of the fused experts that are written as modules
    patterns: dict[str, str] = field(default_factory=dict)  # for each expert, one that names all those of its layer

    def in_config(self, references: list[str]) -> list[str]:
        """The same modules, with one pattern in place of each layer's hundreds of experts."""
        return list(dict.fromkeys(self.patterns.get(reference, reference) for reference in references))


def _refuse_quantized(checkpoint: Checkpoint, stored: Scheme | None) -> None:
    if how := stored or checkpoint.inventory.quantization.method:
        raise BadInputError(
            f"{checkpoint.name} is already quantized: {how}.",
            "Give the original model: rounding twice loses accuracy.",
        )


def _select(matrices: dict[str, StoredMatrix], left_out: set[str], others: list[str], recipe: Recipe) -> Selection:
    left_out = left_out | recipe.skipped([matrix.name for matrix in matrices.values()], others)
    chosen = {key: (each, recipe.scheme_for(each)) for key, each in matrices.items() if each.name not in left_out}
    if not chosen:
        raise BadInputError("No layer is left to quantize.", "Skip fewer, or leave out --feed-forward-only.")
    return Selection(chosen, [*(key for key in matrices if key not in chosen), *others], len(left_out))


def _reference(spec: ModelSpec, name: str) -> str:
    """How a config must name a module. transformers may give it another prefix than the file does."""
    root = max((root for root in spec.names.roots if name.startswith(root)), key=len)
    if root == spec.names.roots[0] and not spec.names.unused:
        return name
    return f"re:(?!.*vision_tower).*{re.escape(name.removeprefix(root))}$"


def _sensitive(checkpoint: Checkpoint) -> set[str]:
    """The routers, and the other small matrices whose rounding would change decisions."""
    return {
        matrix.name
        for layer, parts in zip(checkpoint.model.layers, checkpoint.spec.layer_parts, strict=True)
        for part in parts
        if isinstance(part, MatrixPart) and part.is_sensitive
        for matrix in layer.linears[part.role]
    }


def _experts(layer: StoredLayer, pieces: list[Piece]) -> list[StoredMatrix]:
    """A layer's experts, under the names that they would be written with."""
    return [piece.matrix for piece in pieces] or [each for part in layer.experts.values() for each in part.matrices]


def _with_experts_alike(
    selection: Selection, spec: ModelSpec, experts: list[list[StoredMatrix]], recipe: Recipe
) -> Selection:
    """vLLM needs one scheme for all the experts of a layer, and knows them by other names than some files do."""
    chosen = dict(selection.chosen)
    patterns: dict[str, str] = {}
    for index, matrices in enumerate(experts):
        if not matrices:
            continue
        scheme = recipe.scheme_for(replace(matrices[0], columns=math.gcd(*(each.columns for each in matrices))))
        scheme = replace(scheme, has_zeros=False)  # transformers and many of vLLM's kernels refuse them on experts
        by_reference = {_reference(spec, each.name): each for each in matrices}
        quantized = {key: (each, scheme) for key, each in by_reference.items() if key in chosen}
        chosen |= quantized
        if len(quantized) in (0, len(matrices)):
            patterns |= dict.fromkeys(by_reference, rf"re:.*{spec.names.layer}\.{index}\.(\w+\.)?experts\b.*")
    return replace(selection, chosen=chosen, patterns=patterns)


def _warn_of_parted_groups(groups: list[list[StoredMatrix]], chosen: set[str], warn: Callable[[str], None]) -> None:
    for group in groups:
        if 0 < sum(each.name in chosen for each in group) < len(group):
            names = ", ".join(each.name for each in group[:_NAMES_SHOWN])
            more = " and the rest of that layer's experts" if len(group) > _NAMES_SHOWN else ""
            warn(f"vLLM won't load this: it needs all or none of {names}{more} skipped.")
            return


def _ours(checkpoint: Checkpoint, recipe: Recipe, warn: Callable[[str], None]) -> Selection:
    _refuse_quantized(checkpoint, checkpoint.inventory.scheme)
    spec, model, sensitive = checkpoint.spec, checkpoint.model, _sensitive(checkpoint)
    pieces = [
        pieces_of(layer, each.experts) if each.experts else []
        for layer, each in zip(model.layers, spec.layers, strict=True)
    ]
    experts = list(map(_experts, model.layers, pieces))
    groups = [*(group for layer in (*model.layers, model.outer) for group in layer.linears.values()), *experts]
    matrices = {_reference(spec, each.name): each for group in groups for each in group if each.name not in sensitive}

    left_out: set[str] = set()
    if recipe.feed_forward_only:  # as Meta did for Llama 3.1 405B, sparing the first and last layers too
        dense = [layer.linears.get(role, []) for layer in model.layers[1:-1] for role in ("up", "down")]
        inner = {each.name for group in (*dense, *experts[1:-1]) for each in group}
        left_out = {each.name for each in matrices.values()} - inner
    others = [*spec.names.heads, *(f"re:.*{re.escape(prefix)}" for prefix in spec.names.unused)]
    selection = _select(matrices, left_out, [*others, *sorted(sensitive)], recipe)
    ignored = [_reference(spec, name) if name in sensitive else name for name in selection.ignored]

    chosen = {matrix.name for matrix, _ in selection.chosen.values()}
    _warn_of_parted_groups(groups, chosen, warn)
    # Experts that all stay plain stay fused too.
    split = [piece for layer in pieces if any(each.matrix.name in chosen for each in layer) for piece in layer]
    return _with_experts_alike(replace(selection, ignored=ignored, pieces=split), spec, experts, recipe)


def _foreign(checkpoint: Checkpoint, recipe: Recipe, settings: Settings) -> Selection:
    from llama_wizard.providers.reference.fallback.model import ForeignModel  # transformers takes seconds to import

    if recipe.calibration is not None or recipe.feed_forward_only:
        raise BadInputError(
            f"{checkpoint.name} runs through transformers: {checkpoint.spec.fallback}.",
            "For such a model, leave out --calibration and --feed-forward-only. --skip works.",
        )
    foreign = ForeignModel(checkpoint, settings.trust_remote_code)
    _refuse_quantized(checkpoint, foreign.scheme)
    matrices = {name: matrix for name, matrix in foreign.stored.items() if name != foreign.head}
    if not matrices:
        raise BadInputError(
            f"{checkpoint.name} has no torch Linear layers, which are all that compressed-tensors describes.",
            "Run it as it is: it is quantized as it loads.",
        )
    on_disk = {f"{matrix.name}.weight" for matrix in matrices.values()}
    tables = [name for name, each in checkpoint.source.tensors.items() if len(each.shape) == 2 and name not in on_disk]
    others = [*foreign.linear_names, *(name.removesuffix(".weight") for name in tables)]
    return _select(matrices, set(), [name for name in dict.fromkeys(others) if name not in matrices], recipe)


def select_layers(checkpoint: Checkpoint, recipe: Recipe, settings: Settings, warn: Callable[[str], None]) -> Selection:
    selection = _foreign(checkpoint, recipe, settings) if checkpoint.spec.fallback else _ours(checkpoint, recipe, warn)
    changed = [each for each in selection.chosen.values() if recipe.scheme_for(each[0]) != recipe.scheme]
    if changed:
        matrix, scheme = changed[0]
        warn(
            f"Other programs can't read {recipe.scheme} in {counted(len(changed), 'layer')}, whose widths it does "
            f"not divide. For one, {matrix.name} has {matrix.columns} columns and is written in {scheme}."
        )
    if any(
        recipe.scheme_for(matrix).has_zeros and not scheme.has_zeros for matrix, scheme in selection.chosen.values()
    ):
        warn("Experts are written without zero points, since transformers and many of vLLM's kernels refuse those.")
    return selection
