"""What a quantized checkpoint's config says that its tensors can't.

Loading never takes from it which modules are quantized, since exporters get their own lists wrong.
Only a plan that has no tensors to look at does.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llama_wizard.checkpoint.coverage import EVERY_LINEAR, Coverage, Patterns
from llama_wizard.checkpoint.values import Values, is_positive
from llama_wizard.errors import BadInputError
from llama_wizard.files import read_model_json
from llama_wizard.schemes import BLOCK_SIZE, GROUP_SIZES, Format, Scheme

INTEGER_BITS = (4, 8, 2, 3, 5, 6, 7)  # the commonest first
MXFP4 = Scheme("e2m1", "group", 32)
NVFP4 = Scheme("e2m1", "group", 16)
MODELOPT_FILE = "hf_quant_config.json"
# Older exporters keep their settings out of config.json. Each file implies a method.
SIDE_FILES = {MODELOPT_FILE: "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}

_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype", "static_attention_dtype")
_FP8_BY_TENSOR, _FP8_BY_BLOCK = Scheme("e4m3", "tensor"), Scheme("e4m3", "block")
_MODELOPT_ALGORITHMS = {
    "FP8": _FP8_BY_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("e4m3"),
    "FP8_PB_WO": _FP8_BY_BLOCK,
    "MXFP8": Scheme("e4m3", "group", 32),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "W4A8_MXFP4_FP8": MXFP4,
}
_IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_ALL_LINEARS = Patterns((EVERY_LINEAR,))


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    """A checkpoint's `quantization_config`, in the same terms for every method."""

    method: str | None = None
    group_sizes: tuple[int, ...] = ()  # of groups and of blocks' sides, for sizes that they don't divide
    only_groups: bool = False  # no layer is said to have one scale for a whole row
    symmetric: bool = False  # GPTQ and AWQ store zero points even if all are the middle code
    zeros_less_one: bool = False  # GPTQ's first format stores each zero point less one
    uncompressed: Format | None = None  # weights are still floats, to be rounded to this by their scales
    input_ceiling: float | None = None
    fp8_cache: bool = False
    activation_order: bool = False  # a group's columns are not neighbours
    coverage: Coverage = field(default_factory=Coverage)


def _sizes(*values: Any) -> tuple[int, ...]:
    flat = [size for value in values for size in (value if isinstance(value, list) else [value])]
    return tuple(size for size in flat if isinstance(size, int) and is_positive(size))


def _unsupported(settings: Values, key: str) -> BadInputError:
    return BadInputError(
        f"{settings.source} is quantized with {key} {settings.get(key)!r:.80}, which llama-wizard does not read.",
        "Use the original model, which is quantized as it loads, "
        "or an FP8, MXFP4, NVFP4, compressed-tensors, GPTQ or AWQ copy.",
    )


def _is_fp8(cache_scheme: Any) -> bool:
    if isinstance(cache_scheme, dict):
        return cache_scheme.get("type") == "float" and cache_scheme.get("num_bits") == 8
    return str(cache_scheme).lower() in ("fp8", "static")


def _is_grouped(weights: Values) -> bool:
    return bool(_sizes(weights.get("group_size"), weights.get("block_structure")))


def _patterns(*lists: Any, exact: bool = False) -> Patterns:
    return Patterns(tuple(str(name) for names in lists if isinstance(names, list) for name in names), exact)


def _covering(settings: Values, *rules: tuple[Patterns, Scheme | None], exact: bool = False) -> Coverage:
    return Coverage(rules, _patterns(*map(settings.get, _IGNORE_KEYS), exact=exact))


def _grouped(format: Format, group_size: Any, has_zeros: bool = False) -> Scheme:
    """A size that is absent or -1 means whole rows."""
    if not (sizes := _sizes(group_size)):
        return Scheme(format, has_zeros=has_zeros)
    return Scheme(format, "group", math.gcd(sizes[-1], max(GROUP_SIZES)), has_zeros)


def _in_blocks(sides: Any) -> Scheme:
    return _FP8_BY_BLOCK if sides == [BLOCK_SIZE, BLOCK_SIZE] else _grouped("e4m3", sides)


def _integer_scheme(bits: int, group_size: Any, symmetric: bool) -> Scheme:
    return _grouped("int8" if bits > 4 else "int4", group_size, not symmetric)


def _group_scheme(weights: Values) -> Scheme:
    """The scheme of one of compressed-tensors' groups."""
    kind, bits, group_size = weights.get("type", "int"), weights.count("num_bits", 8), weights.get("group_size")
    if kind == "int" and bits in INTEGER_BITS:
        return _integer_scheme(bits, group_size, weights.flag("symmetric", True))
    if (kind, bits) == ("float", 4) and group_size in (NVFP4.group_size, MXFP4.group_size):
        return Scheme("e2m1", "group", int(group_size))
    if (kind, bits) != ("float", 8):
        raise _unsupported(Values({"weights": f"{kind}{bits}"}, weights.source), "weights")
    if sides := weights.get("block_structure"):
        return _in_blocks(sides)
    return _FP8_BY_TENSOR if weights.get("strategy") == "tensor" else _grouped("e4m3", group_size)


def _preset_scheme(name: str) -> Scheme | None:
    """For a group that is only the name of one of compressed-tensors' presets."""
    presets = {
        "NVFP4": NVFP4,
        "MXFP4": MXFP4,
        "FP8_BLOCK": _FP8_BY_BLOCK,
        "FP8_DYNAMIC": Scheme("e4m3"),
        "FP8": _FP8_BY_TENSOR,
        "W4": Scheme("int4", "group", 128, has_zeros=name.upper().endswith("ASYM")),
        "W8": Scheme("int8"),
    }
    return next((scheme for start, scheme in presets.items() if name.upper().startswith(start)), None)


def _compressed_tensors(settings: Values) -> QuantizationConfig:
    if settings.get("transform_config"):
        raise _unsupported(settings, "transform_config")
    if settings.section("sparsity_config").get("format", "dense") != "dense":
        raise _unsupported(settings, "sparsity_config")
    if str(settings.get("format")).startswith("marlin"):
        raise _unsupported(settings, "format")
    groups = settings.section("config_groups")
    # A group may be a preset's name and its targets, or quantize attention and have no weights.
    spelled_out = [groups.section(name) for name in groups.written if isinstance(groups.get(name), dict)]
    weights = [group.section("weights") for group in spelled_out if group.get("weights")]
    rules: list[tuple[Patterns, Scheme | None]] = [
        (_patterns(group.get("targets"), exact=True), _group_scheme(group.section("weights")))
        for group in spelled_out
        if group.get("weights")
    ]
    formats = {scheme.format for _, scheme in rules if scheme}
    rules += [(_patterns(each, exact=True), _preset_scheme(name)) for name, each in groups.written.items()]
    is_compressed = settings.get("quantization_status") == "compressed" or settings.get("format") != "dense"
    # Weights that are still floats can be rounded here only to a format of exactly their width.
    can_round = len(formats) == 1 and formats != {"e2m1"} and all(each.get("num_bits", 8) in (4, 8) for each in weights)
    return QuantizationConfig(
        group_sizes=_sizes(*(each.get(key) for each in weights for key in ("group_size", "block_structure"))),
        only_groups=spelled_out != [] and len(spelled_out) == len(groups.written) and all(map(_is_grouped, weights)),
        uncompressed=formats.pop() if can_round and not is_compressed else None,
        activation_order=any(each.get("actorder") in (True, "group", "dynamic") for each in weights),
        coverage=_covering(settings, *rules, exact=True),
    )


def _fp8(settings: Values) -> QuantizationConfig:
    sizes = _sizes(settings.get("weight_block_size"))
    scheme = _in_blocks(list(sizes)) if sizes else _FP8_BY_TENSOR
    coverage = _covering(settings, (_ALL_LINEARS, scheme))
    return QuantizationConfig(group_sizes=sizes, only_groups=bool(sizes), coverage=coverage)


def _mxfp4(settings: Values) -> QuantizationConfig:
    """As gpt-oss is released. transformers applies it to experts alone."""
    return QuantizationConfig(coverage=_covering(settings, (Patterns(("experts",)), MXFP4)))


def _fbgemm(settings: Values) -> QuantizationConfig:
    coverage = _covering(settings, (_ALL_LINEARS, Scheme("e4m3")))
    return QuantizationConfig(input_ceiling=settings.number("activation_scale_ub", 1200.0), coverage=coverage)


def _modelopt_scheme(settings: Values) -> Scheme:
    algorithm = settings.text("quant_algo", "FP8").upper()
    if algorithm not in _MODELOPT_ALGORITHMS and not algorithm.startswith("FP8"):
        raise _unsupported(settings, "quant_algo")
    return _MODELOPT_ALGORITHMS.get(algorithm, _FP8_BY_TENSOR)


def _modelopt(settings: Values) -> QuantizationConfig:
    if settings.get("quant_algo") != "MIXED_PRECISION":
        return QuantizationConfig(coverage=_covering(settings, (_ALL_LINEARS, _modelopt_scheme(settings))))
    layers = settings.section("quantized_layers")
    names: dict[Scheme, list[str]] = {}
    for name in layers.written:
        names.setdefault(_modelopt_scheme(layers.section(name)), []).append(name)
    rules = [(_patterns(each), scheme) for scheme, each in names.items()]
    return QuantizationConfig(coverage=_covering(settings, *rules))


def _integer_coverage(settings: Values, symmetric: bool) -> Coverage:
    def scheme(layer: dict[str, Any]) -> Scheme | None:
        own = Values(settings.written | layer, settings.source)
        bits, group_size = own.get("bits", own.get("w_bit", 4)), own.get("group_size", own.get("q_group_size", 128))
        return _integer_scheme(bits, group_size, symmetric and own.get("sym", True)) if bits in INTEGER_BITS else None

    rules: list[tuple[Patterns, Scheme | None]] = []
    # GPTQModel's exceptions are expressions, after `-:` for layers that stay plain.
    for key, layer in settings.section("dynamic").written.items():
        is_quantized = isinstance(layer, dict) and not key.startswith("-:")
        rules.append((Patterns((f"re:{re.sub('^[-+]:', '', key)}",)), scheme(layer) if is_quantized else None))
    # AutoRound's are names or expressions, and there may be one for each of thousands of layers.
    names: dict[Scheme | None, list[str]] = {}
    for key, layer in settings.section("extra_config").written.items():
        if isinstance(layer, dict):
            names.setdefault(scheme(layer), []).append(f"re:{key}" if "*" in key else key)
    rules += [(_patterns(each), found) for found, each in names.items()]
    targets = Patterns((EVERY_LINEAR, "lm_head")) if settings.get("lm_head") else _ALL_LINEARS
    return _covering(settings, *rules, (targets, scheme({})))


def _integers(settings: Values, symmetric: bool, zeros_less_one: bool) -> QuantizationConfig:
    if settings.get("bits", settings.get("w_bit", 4)) not in INTEGER_BITS:
        raise _unsupported(settings, "bits" if settings.get("bits") else "w_bit")
    exceptions = [*settings.section("dynamic").written.values(), *settings.section("extra_config").written.values()]
    layers = [settings.written, *(layer for layer in exceptions if isinstance(layer, dict))]
    return QuantizationConfig(
        group_sizes=_sizes(*(layer.get(key) for layer in layers for key in ("group_size", "q_group_size"))),
        only_groups=all(layer.get("group_size") != -1 for layer in layers),
        symmetric=symmetric and all(layer.get("sym", True) for layer in layers),
        zeros_less_one=zeros_less_one,
        activation_order=any(layer.get("desc_act") for layer in layers),
        coverage=_integer_coverage(settings, symmetric),
    )


def _gptq(settings: Values) -> QuantizationConfig:
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    if (layout := settings.text(key, "gptq")) not in ("gptq", "gptq_v2"):
        raise _unsupported(settings, key)
    if settings.get("is_marlin_format"):
        raise _unsupported(settings, "is_marlin_format")
    return _integers(settings, settings.flag("sym", False), zeros_less_one=layout == "gptq")


def _awq(settings: Values) -> QuantizationConfig:
    key = "version" if settings.get("version") else "format"
    if settings.text(key, "gemm").lower() != "gemm":
        raise _unsupported(settings, key)
    return _integers(settings, symmetric=False, zeros_less_one=False)


def _auto_round(settings: Values) -> QuantizationConfig:
    packing = settings.text("packing_format", settings.text("backend", "auto_round:auto_gptq"))
    return _integers(settings, settings.flag("sym", False), "gptq" in packing and "gptqmodel" not in packing)


_METHODS: dict[str, Callable[[Values], QuantizationConfig]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "quark": _fp8,
    "mxfp4": _mxfp4,
    "fbgemm-fp8": _fbgemm,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
}


def _find_settings(config: Values, folder: Path) -> Values:
    settings = config.section("quantization_config" if config.get("quantization_config") else "compression_config")
    if not settings.written:
        settings = config.section("text_config").section("quantization_config")
    for filename, method in SIDE_FILES.items():
        if (folder / filename).exists() and (filename == MODELOPT_FILE or not settings.written):
            side = Values(read_model_json(folder / filename), config.source, filename)
            return settings.over(**{"quant_method": method, **side.written, **side.section("quantization").written})
    return settings.over(quant_method="modelopt") if settings.get("quant_algo") else settings


def is_quantized(config: dict[str, Any], folder: Path, model: str) -> bool:
    """By any method, whether we read it or not."""
    return bool(_find_settings(Values(config, model), folder).written)


def read_quantization(config: dict[str, Any], folder: Path, model: str) -> QuantizationConfig:
    settings = _find_settings(Values(config, model), folder)
    if not settings.written:
        return QuantizationConfig()
    method = settings.text("quant_method").lower().replace("_", "-").removeprefix("intel/")
    if method not in _METHODS:
        raise _unsupported(settings, "quant_method")
    fp8_cache = any(_is_fp8(settings.get(key)) for key in _CACHE_KEYS)
    return replace(_METHODS[method](settings), method=method, fp8_cache=fp8_cache)
