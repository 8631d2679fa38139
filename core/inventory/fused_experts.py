"""Presents tensors that hold all of a layer's experts as the tensors of one linear layer for each expert.

So whatever format is read for a linear layer is read for fused experts too.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.checkpoint.claims import CHECK_CONFIG, Claims
from llama_wizard.checkpoint.matrices import WEIGHT_NAMES, StoredMatrix, claim_matrix
from llama_wizard.checkpoint.quantization import QuantizationConfig
from llama_wizard.checkpoint.stored import TYPES, StoredTensor

# A linear layer's tensors, by the last part of their names.
_SCALES = ("weight_scale", "weight_scale_inv")
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_OTHERS = ("weight_zero_point", "weight_g_idx", "qzeros", "scales", "g_idx", "bias")
_INPUT_SCALES = ("input_scale", "activation_scale")
_UNNEEDED = ("weight_shape", "input_global_scale", "input_zero_point")
_GPT_OSS_ENDINGS = {"weight_packed": "_blocks", "weight_scale": "_scales"}
_PER_EXPERT_FIELDS = ("weight", "scales", "zeros", "groups", "bias", "global_scale")


def _find(tensors: Mapping[str, StoredTensor], stack: str, key: str) -> StoredTensor | None:
    """`weight_scale` may be `.weight_scale` (Granite), `_weight_scale` (ModelOpt) or `_scale` (vLLM), and so on."""
    endings = [f".{key}", f"_{key}"]
    if key.startswith("weight") and key != "weight_g_idx":  # `_g_idx` is GPTQ's
        endings.append(key.removeprefix("weight"))
    if key in _GPT_OSS_ENDINGS and f"{stack}_qzeros" not in tensors:  # beside zeros, `_scales` are GPTQ's
        endings.append(_GPT_OSS_ENDINGS[key])
    return next((tensors[stack + ending] for ending in endings if stack + ending in tensors), None)


def fused_weight(tensors: Mapping[str, StoredTensor], stack: str) -> StoredTensor | None:
    """The weights or codes of all the experts. `stack` is the plain tensor's name, without any `.weight`."""
    return next((tensor for key in WEIGHT_NAMES if (tensor := _find(tensors, stack, key))), None)


def is_by_column(claims: Claims, shapes: dict[str, tuple[int, int]]) -> bool:
    """Whether a layer's stacks are [expert, input, output]. One of the two may be square, but never both."""
    weights = [(_find(claims.unclaimed, stack, "weight"), rows) for stack, (rows, _) in shapes.items()]
    return any(each and each.shape[2:] == (rows,) and each.shape[1] != rows for each, rows in weights)


def _first_entry(tensor: StoredTensor, key: str, rows: int, count: int, by_column: bool) -> StoredTensor:
    """The first expert's part of a tensor, in the shape that a linear layer would store it in."""
    if key in (*_SCALES, *_GLOBAL_SCALES) and math.prod(tensor.shape) == 1:
        return replace(tensor, shape=())  # ModelOpt gives all the experts one scale
    if tensor.shape[:1] != (count,):
        raise tensor.refuse(f"has shape {list(tensor.shape)}, but the config implies {count} experts", CHECK_CONFIG)
    entry = tensor.entry(0)
    if key == "weight_packed" and len(entry.shape) == 3:  # gpt-oss has an axis for the groups of a row
        return replace(entry, shape=(entry.shape[0], math.prod(entry.shape[1:])))
    # Scales follow the axes of their weights, except that those of whole rows may be a column either way.
    is_swapped = key == "weight" or (key in _SCALES and entry.shape != (rows, 1))
    if by_column and is_swapped and len(entry.shape) == 2:
        return replace(entry, shape=entry.shape[::-1], transposed=True)
    return entry


def _claim_first(
    name: str, tensors: dict[str, StoredTensor], shape: tuple[int, int], has_halves: bool, config: QuantizationConfig
) -> StoredMatrix:
    """With `has_halves`, the gate and the up projection may each have their own scale for a whole matrix."""
    keys = _GLOBAL_SCALES if config.group_sizes else (*_GLOBAL_SCALES, *_SCALES)
    pairs = {key: each for key, each in tensors.items() if has_halves and key in keys and math.prod(each.shape) == 2}
    as_one = tensors | {key: replace(each, shape=()) for key, each in pairs.items()}
    claims = Claims({f"{name}.{key}": each for key, each in as_one.items()})
    matrix = claim_matrix(claims, name, *shape, config)
    for left_over in claims.unclaimed.values():
        raise left_over.refuse("has no use beside the other tensors of these experts", CHECK_CONFIG)
    for key, pair in pairs.items():
        if key in _GLOBAL_SCALES:
            matrix = replace(matrix, global_scale=pair)
        else:
            matrix = replace(matrix, scales=pair, tile=(matrix.rows // 2, matrix.columns))
    return matrix


def _for_expert(first: StoredMatrix, stack: str, expert: int) -> StoredMatrix:
    parts = {field: tensor.for_expert(expert) for field in _PER_EXPERT_FIELDS if (tensor := getattr(first, field))}
    return replace(first, name=f"{stack}.{expert}", **parts)


def claim_fused(
    claims: Claims, stack: str, shape: tuple[int, int], by_column: bool, spec: ExpertsSpec, config: QuantizationConfig
) -> list[StoredMatrix]:
    """A matrix of `shape` for each expert."""

    def take(keys: tuple[str, ...]) -> dict[str, StoredTensor]:
        found = ((key, _find(claims.unclaimed, stack, key)) for key in keys)
        return {key: claims.take(tensor.name, dtypes=TYPES) for key, tensor in found if tensor}

    # `take` raises the error for a missing tensor.
    if not fused_weight(claims.unclaimed, stack):
        claims.take(stack)
    if spec.has_bias and not _find(claims.unclaimed, stack, "bias"):
        claims.take(f"{stack}_bias")

    whole = take((*WEIGHT_NAMES, *_SCALES, *_GLOBAL_SCALES, *_OTHERS))
    tensors = {key: _first_entry(tensor, key, shape[0], spec.count, by_column) for key, tensor in whole.items()}
    has_halves = shape[0] == 2 * spec.width and not spec.fused_interleaved
    first = _claim_first(stack, tensors, shape, has_halves, config)
    if first.scales:
        take(_UNNEEDED)
        # The experts run as one product, so the largest of their input scales serves them all.
        first = replace(first, input_scale=next(iter(take(_INPUT_SCALES).values()), None))
    return [_for_expert(first, stack, expert) for expert in range(spec.count)]
