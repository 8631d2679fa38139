"""What `llama quantize` is asked to do, and the scheme that this gives each layer."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.errors import BadInputError
from llama_wizard.schemes import BLOCK_SIZE, DEFAULT_INT4, GROUP_SIZES, Scheme


def exportable(scheme: Scheme | None) -> Scheme:
    if scheme is None or not scheme.is_quantized or scheme.format == "e5m2":
        raise BadInputError(
            f"The compressed-tensors format has no quantization to {scheme.format if scheme else 'none'}.",
            "Set --quantization to fp8, fp8_tensor, fp8_block, int8 or int4.",
        )
    # vLLM needs one scheme for q, k and v, so the bytes that loading spends on int8 go to smaller groups.
    return replace(scheme, group_size=32) if scheme == DEFAULT_INT4 else scheme


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of `llama quantize` that decide what is written."""

    scheme: Scheme
    calibration: str | None = None  # the text to measure static scales or rounding errors on
    kv_scales: bool = False
    query_scales: bool = False
    skip: tuple[str, ...] = ()
    feed_forward_only: bool = False

    def __post_init__(self) -> None:
        if self.kv_scales and self.calibration is None:
            raise BadInputError(
                "Scales for attention and an FP8 KV cache are measured on a text.",
                "Add `--calibration FILE`, with text like that which the model will see.",
            )
        if self.calibration is not None and not (self.static_activations or self.feeds_errors_back or self.kv_scales):
            raise BadInputError(
                f"--calibration does nothing for {self.scheme}, which has no static activation scales.",
                "Leave it out, add `--kv-cache-dtype fp8`, or use `--quantization fp8`, `int8` or `int4`.",
            )
        for pattern in self.skip:
            try:
                _matches(pattern, "")
            except re.error as error:
                raise BadInputError(f"--skip {pattern!r} is no regular expression: {error}.", "Correct it.") from error

    @property
    def static_activations(self) -> bool:
        return self.calibration is not None and self.scheme.is_fp8 and self.scheme.granularity != "block"

    @property
    def feeds_errors_back(self) -> bool:
        return self.calibration is not None and not self.scheme.is_fp8

    def scheme_for(self, matrix: StoredMatrix) -> Scheme:
        """Other programs need groups and blocks that divide a row."""
        if self.scheme.granularity == "block" and matrix.columns % BLOCK_SIZE:
            return Scheme(self.scheme.format)
        if self.scheme.granularity != "group":
            return self.scheme
        sizes = [size for size in GROUP_SIZES if size <= self.scheme.group_size and matrix.columns % size == 0]
        return replace(self.scheme, group_size=max(sizes)) if sizes else Scheme(self.scheme.format)

    def skipped(self, names: list[str], others: list[str]) -> set[str]:
        """The `names` that --skip matches. A pattern may also name one of `others`, which are never quantized."""
        for pattern in self.skip:
            if not any(_matches(pattern, name) for name in names + others):
                raise BadInputError(
                    f"--skip {pattern!r} matches no layer.",
                    f"Layers have names like {names[-1]}. Give part of one, a glob, or re: and a regular expression.",
                )
        return {name for name in names if any(_matches(pattern, name) for pattern in self.skip)}


def _matches(pattern: str, name: str) -> bool:
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), name))
    # By whole parts of the name, so that layers.1 is not layers.10.
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
