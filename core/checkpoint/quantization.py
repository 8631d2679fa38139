"""What a quantized checkpoint's config says that its tensors can't.

Which modules are quantized is never taken from it: exporters get their own lists wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llama_wizard.checkpoint.values import Values, is_positive
from llama_wizard.errors import BadInputError
from llama_wizard.files import read_model_json
from llama_wizard.schemes import Format

INTEGER_BITS = (4, 8, 2, 3, 5, 6, 7)  # the commonest first
MODELOPT_FILE = "hf_quant_config.json"
# Older exporters keep their settings out of config.json. Each file implies a method.
SIDE_FILES = {MODELOPT_FILE: "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}

_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "static_kv_dtype", "static_attention_dtype")


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    method: str | None = None
    group_sizes: tuple[int, ...] = ()  # of groups and of blocks' sides, for sizes that they don't divide
    only_groups: bool = False  # no layer is said to have one scale for a whole row
    symmetric: bool = False  # GPTQ and AWQ store zero points even if all are the middle code
    zeros_less_one: bool = False
    uncompressed: Format | None = None  # weights are still floats, to be rounded to this by their scales
    input_ceiling: float | None = None
    fp8_cache: bool = False


def _sizes(*values: Any) -> tuple[int, ...]:
    flat = [size for value in values for size in (value if isinstance(value, list) else [value])]
    return tuple(size for size in flat if isinstance(size, int) and is_positive(size))


def _unsupported(settings: Values, key: str) -> BadInputError:
    return BadInputError(
        f"{settings.source} is quantized with {key} {settings.get(key)!r:.80}, which llama-wizard does not read.",
        "Use the original model, which is quantized as it loads, or an FP8, compressed-tensors, GPTQ or AWQ copy.",
    )


def _is_fp8(cache_scheme: Any) -> bool:
    if isinstance(cache_scheme, dict):
        return cache_scheme.get("type") == "float" and cache_scheme.get("num_bits") == 8
    return str(cache_scheme).lower() in ("fp8", "static")


def _is_grouped(weights: Values) -> bool:
    return bool(_sizes(weights.get("group_size"), weights.get("block_structure")))


def _compressed_tensors(settings: Values) -> QuantizationConfig:
    if settings.get("transform_config"):
        raise _unsupported(settings, "transform_config")
    if settings.section("sparsity_config").get("format", "dense") != "dense":
        raise _unsupported(settings, "sparsity_config")
    if str(settings.get("format")).startswith(("marlin", "nvfp4", "mxfp4")):
        raise _unsupported(settings, "format")
    groups = settings.section("config_groups")
    # A group may be a preset's name and its targets, or quantize attention and have no weights.
    spelled_out = [groups.section(name) for name in groups.written if isinstance(groups.get(name), dict)]
    weights = [group.section("weights") for group in spelled_out if group.get("weights")]
    formats: set[Format | None] = set()
    for each in weights:
        is_float, bits = each.get("type") == "float", each.count("num_bits", 8)
        if each.get("type", "int") not in ("int", "float") or bits not in ((8,) if is_float else INTEGER_BITS):
            raise _unsupported(Values({"weights": f"{each.get('type', 'int')}{bits}"}, settings.source), "weights")
        formats.add("e4m3" if is_float else "int8" if bits == 8 else "int4" if bits == 4 else None)
    is_compressed = settings.get("quantization_status") == "compressed" or settings.get("format") != "dense"
    return QuantizationConfig(
        group_sizes=_sizes(*(each.get(key) for each in weights for key in ("group_size", "block_structure"))),
        only_groups=spelled_out != [] and len(spelled_out) == len(groups.written) and all(map(_is_grouped, weights)),
        uncompressed=None if is_compressed or len(formats) != 1 else formats.pop(),
    )


def _fp8(settings: Values) -> QuantizationConfig:
    sizes = _sizes(settings.get("weight_block_size"))
    return QuantizationConfig(group_sizes=sizes, only_groups=bool(sizes))


def _fbgemm(settings: Values) -> QuantizationConfig:
    return QuantizationConfig(input_ceiling=settings.number("activation_scale_ub", 1200.0))


def _modelopt(settings: Values) -> QuantizationConfig:
    if not settings.text("quant_algo", "FP8").upper().startswith(("FP8", "MXFP8")):
        raise _unsupported(settings, "quant_algo")
    return QuantizationConfig()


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
