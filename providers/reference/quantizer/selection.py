"""Which of a checkpoint's matrices are quantized, under the names that other programs know them by."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.checkpoint.placement import StoredLayer
from llama_wizard.errors import BadInputError
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.loading.load import Settings
from llama_wizard.providers.reference.quantizer.recipe import Recipe
from llama_wizard.schemes import Scheme
from llama_wizard.units import counted


@dataclass(frozen=True)
class Selection:
    chosen: dict[str, tuple[StoredMatrix, Scheme]]  # by the name or pattern that a config refers to it by
    ignored: list[str]
    kept: int  # layers that could have been quantized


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


def _feed_forward(layer: StoredLayer) -> list[StoredMatrix]:
    dense = [matrix for role in ("up", "down") for matrix in layer.linears.get(role, [])]
    return dense + [matrix for experts in layer.experts.values() for matrix in experts.matrices]


def _ours(checkpoint: Checkpoint, recipe: Recipe, warn: Callable[[str], None]) -> Selection:
    def reference(name: str) -> str:
        if name.startswith(names.roots[0]) and not names.unused:
            return name
        # transformers gives it another prefix than the file does.
        return f"re:(?!.*vision_tower).*{re.escape(name[name.index(f'{names.layer}.') :])}$"

    _refuse_quantized(checkpoint, checkpoint.inventory.scheme)
    model, names, left_out = checkpoint.model, checkpoint.spec.names, set()
    if recipe.feed_forward_only:  # as Meta did for Llama 3.1 405B, sparing the first and last layers too
        inner = {matrix.name for layer in model.layers[1:-1] for matrix in _feed_forward(layer)}
        left_out = {matrix.name for matrix in model.matrices} - inner
    others = [*names.heads, *(f"re:.*{re.escape(prefix)}" for prefix in names.unused)]
    selection = _select({reference(matrix.name): matrix for matrix in model.matrices}, left_out, others, recipe)
    chosen = {matrix.name for matrix, _ in selection.chosen.values()}
    for parts in (parts for layer in model.layers for parts in layer.linears.values()):
        if 0 < sum(part.name in chosen for part in parts) < len(parts):
            warn(f"vLLM won't load this: it needs all or none of {', '.join(part.name for part in parts)} skipped.")
            break
    return selection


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
    if changed := [each for each in selection.chosen.values() if each[1] != recipe.scheme]:
        matrix, scheme = changed[0]
        warn(
            f"Other programs can't read {recipe.scheme} in {counted(len(changed), 'layer')}, whose widths it does "
            f"not divide. For one, {matrix.name} has {matrix.columns} columns and is written in {scheme}."
        )
    return selection
