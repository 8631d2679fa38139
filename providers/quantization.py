"""`quantization` as a tagged union, and the names that people use for its members."""

import json
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from llama_wizard.providers.coercion import WHOLE, Config, inline_mapping, keyword, one_of, read_tagged
from llama_wizard.schemes import DEFAULT_INT4, DEFAULT_INT8, GROUP_SIZES, Scheme
from llama_wizard.suggest import nearest


class AutoQuantization(Config):
    """A quantized checkpoint as it is stored, and FP8 for any other."""

    type: Literal["auto"] = "auto"

    def scheme(self) -> Scheme:
        return Fp8Quantization().scheme()


class Unquantized(Config):
    """A plain floating-point type. `none` keeps the checkpoint's own."""

    type: Literal["none", "fp32", "bf16", "fp16"] = "none"

    def scheme(self) -> Scheme | None:
        return None if self.type == "none" else Scheme(self.type)


class Fp8Quantization(Config):
    """8-bit floats, with a scale for each row, tensor or block of 128 by 128."""

    type: Literal["fp8"] = "fp8"
    format: Annotated[Literal["e4m3", "e5m2"], one_of("e4m3", "e5m2", e4m3fn="e4m3")] = "e4m3"
    granularity: Annotated[
        Literal["row", "tensor", "block"],
        one_of("row", "tensor", "block", channel="row", per_row="row", per_tensor="tensor", per_block="block"),
    ] = "row"

    def scheme(self) -> Scheme:
        return Scheme(self.format, self.granularity)


def _group_size(size: int) -> int:
    if size not in GROUP_SIZES:
        raise ValueError(f"{size} is not valid. Choose from: {', '.join(map(str, GROUP_SIZES))}.")
    return size


GroupSize = Annotated[int, WHOLE, AfterValidator(_group_size), Field(json_schema_extra={"enum": [*GROUP_SIZES]})]


class Int8Quantization(Config):
    """8-bit integers, with a scale for each group of columns."""

    type: Literal["int8"] = "int8"
    group_size: GroupSize = DEFAULT_INT8.group_size

    def scheme(self) -> Scheme:
        return Scheme("int8", "group", self.group_size)


class Int4Quantization(Config):
    """4-bit integers in groups of columns. Without a group size: zero points too, and int8 where it pays most."""

    type: Literal["int4"] = "int4"
    group_size: GroupSize | None = None

    def scheme(self) -> Scheme:
        return DEFAULT_INT4 if self.group_size is None else Scheme("int4", "group", self.group_size)


_TYPES: dict[str, type[Config]] = {
    "auto": AutoQuantization,
    "fp8": Fp8Quantization,
    "int8": Int8Quantization,
    "int4": Int4Quantization,
    **dict.fromkeys(("none", "bf16", "fp16", "fp32"), Unquantized),
}

# The first name for a value is the one that we print.
_ALIASES: dict[str, dict[str, str]] = {
    "fp8_tensor": {"type": "fp8", "granularity": "tensor"},
    "fp8_block": {"type": "fp8", "granularity": "block"},
    "fp8_e5m2": {"type": "fp8", "format": "e5m2"},
    "e5m2_e5m2_f16": {"type": "fp8", "format": "e5m2", "granularity": "tensor"},
    "e4m3_e4m3_f16": {"type": "fp8", "granularity": "tensor"},
    "e5m2": {"type": "fp8", "format": "e5m2"},
    **{name: {"type": "fp8"} for name in ("fp8_mixed", "fp8_row", "fp8_e4m3", "e4m3", "float8")},
    "int4_mixed": {"type": "int4"},
    "bfloat16": {"type": "bf16"},
    "float16": {"type": "fp16"},
    "float32": {"type": "fp32"},
    **{name: {"type": "none"} for name in ("off", "false")},
}


def _read_quantization(value: object) -> Config:
    value = inline_mapping(value, "{type: fp8}")
    if isinstance(value, Config):
        value = value.model_dump()
    fields = dict(value) if isinstance(value, Mapping) else {"type": value}
    key = next((key for key in fields if keyword(key) == "type"), None)
    if key is None:
        raise ValueError(f"This needs a `type`. Choose from: {', '.join(_TYPES)}.")
    written = fields.pop(key)
    name = keyword(written)
    if name not in _TYPES and name not in _ALIASES:
        match = nearest(name, _TYPES) or nearest(name, _ALIASES)
        guess = f"Did you mean {match!r}? " if match else ""
        raise ValueError(f"{written!r} is not a quantization. {guess}Choose from: {', '.join(_TYPES)}.")
    return read_tagged({**_ALIASES.get(name, {"type": name}), **fields}, _TYPES, "auto")


Quantization = Annotated[
    AutoQuantization | Unquantized | Fp8Quantization | Int8Quantization | Int4Quantization,
    Field(discriminator="type"),
    BeforeValidator(_read_quantization),
]


def shortest_name(quantization: Config) -> str:
    """What to type to get this value again."""
    fields = quantization.model_dump()
    names = (name for name in (fields["type"], *_ALIASES) if _read_quantization(name) == quantization)
    return next(names, json.dumps(fields).replace('"', ""))
