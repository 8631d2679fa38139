"""The `quantization_config` of a compressed-tensors checkpoint."""

from typing import Any

from llama_wizard.providers.reference.quantizer.recipe import Recipe
from llama_wizard.providers.reference.quantizer.selection import Selection
from llama_wizard.schemes import BITS, BLOCK_SIZE, Scheme

_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_STATIC_FP8 = {**_FP8, "strategy": "tensor", "dynamic": False}


def _weights(scheme: Scheme) -> dict[str, Any]:
    return {
        "type": "float" if scheme.is_fp8 else "int",
        "num_bits": BITS[scheme.format],
        "symmetric": not scheme.has_zeros,
        "strategy": "channel" if scheme.granularity == "row" else scheme.granularity,
        "group_size": scheme.group_size or None,
        "block_structure": [BLOCK_SIZE, BLOCK_SIZE] if scheme.granularity == "block" else None,
        "dynamic": False,
    }


def _activations(recipe: Recipe, scheme: Scheme) -> dict[str, Any] | None:
    if recipe.static_activations:
        return _STATIC_FP8
    if scheme.granularity == "block":
        return {**_FP8, "strategy": "group", "group_size": BLOCK_SIZE, "dynamic": True}
    return {**_FP8, "strategy": "token", "dynamic": True} if scheme.is_fp8 else None


def describe(recipe: Recipe, selection: Selection, family: str) -> dict[str, Any]:
    format = "float-quantized" if recipe.scheme.is_fp8 else "pack-quantized"
    targets: dict[Scheme, list[str]] = {}
    for name, (_, scheme) in selection.chosen.items():
        targets.setdefault(scheme, []).append(name)
    groups: list[dict[str, Any]] = [
        {
            "targets": selection.in_config(names) if len(targets) > 1 else ["Linear"],
            "weights": _weights(scheme),
            "input_activations": _activations(recipe, scheme),
            "format": format,
        }
        for scheme, names in targets.items()
    ]
    if recipe.query_scales:
        groups.append({"targets": [f"{family}Attention"], "weights": None, "input_activations": _STATIC_FP8})
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": selection.in_config(selection.ignored),
        "kv_cache_scheme": _STATIC_FP8 if recipe.kv_scales else None,
    }
