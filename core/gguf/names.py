"""Tells from file names which GGUF models a repository or a folder holds, and which of them a tag means."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from llama_wizard.checkpoint import containers
from llama_wizard.errors import BadInputError
from llama_wizard.gguf.header import part_names

SUFFIX = ".gguf"

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf\Z", re.IGNORECASE)
# Unsloth puts UD- before the name of a mix of its own.
_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|X{0,2}[SML]|NL|P))+|BF16|FP?(?:16|32)|MXFP4(?:_MOE)?|NVFP4)(?![A-Z0-9])"
)
# Vision towers and draft heads lie beside the models, and are named after quantizations too.
_COMPANION = re.compile(r"(?i:mmproj)|^(?:mtp|eagle3|dflash|dspark)-")
# The kernels hold these at their own size.
_BEST_FIRST = ("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "MXFP4", "MXFP4_MOE", "Q4_0")
_USUAL = "Q4_K_M"
_FLOATS = ("BF16", "F16", "FP16", "F32", "FP32")


@dataclass(frozen=True)
class Variant:
    """One model among GGUF files: a whole file, or the parts of a split one."""

    parts: tuple[str, ...]  # paths within the repository or folder
    label: str  # names it alone, after a repository's name and a colon
    size: int = 0  # 0 if it is not known

    @property
    def path(self) -> str:
        """Without the suffix and the part's number."""
        return without_ending(self.parts[0])

    @property
    def tag(self) -> str:
        """Such as Q4_K_M. Empty if neither its name nor its folder's has one."""
        return next(reversed(_TAG.findall(self.path.upper())), "")

    @property
    def plain_tag(self) -> str:
        return self.tag.removeprefix("UD-")

    @property
    def model(self) -> str:
        """What all quantizations of one model have in common."""
        return re.sub(r"[\W_]", "", _TAG.sub("", PurePosixPath(self.path).name.upper()))

    def files_in(self, folder: Path) -> list[Path]:
        return [folder / part for part in self.parts]


def without_ending(filename: str) -> str:
    return _ENDING.sub("", filename)


def has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def is_tag(text: str) -> bool:
    """Whether it names a quantization or a file."""
    return has_suffix(text) or bool(_TAG.fullmatch(text.upper()))


def _is_model(variant: Variant) -> bool:
    name = PurePosixPath(variant.path).name
    # A model that was quantized with an importance matrix may say so in its name, beside its tag.
    is_imatrix = "imatrix" in name.lower() and not _TAG.search(name.upper())
    return not (is_imatrix or name.startswith(".") or _COMPANION.search(name))


def variants_in(sizes: Mapping[str, int | None], must_be_whole: bool = True) -> list[Variant]:
    """From a listing, with each file's size."""
    groups = {tuple(part_names(name)) for name in sizes if has_suffix(name)}
    by_path: dict[str, Variant] = {}
    for parts in sorted(groups, key=lambda parts: (len(parts), parts)):
        variant = Variant(parts, parts[0], sum(sizes.get(part) or 0 for part in parts))
        if _is_model(variant) and (not must_be_whole or all(part in sizes for part in parts)):
            by_path.setdefault(variant.path, variant)  # some publishers give a file both whole and split
    counts = Counter(variant.tag for variant in by_path.values())
    found = (variant for _, variant in sorted(by_path.items()))
    return [replace(each, label=each.tag) if each.tag and counts[each.tag] == 1 else each for each in found]


def sizes_in(folder: Path, filenames: Iterable[str]) -> dict[str, int]:
    """Of those that are GGUF files by name, and are there."""
    sizes = {}
    for name in filter(has_suffix, filenames):
        with suppress(OSError):
            sizes[name] = (folder / name).stat().st_size
    return sizes


def has_other_weights(filenames: Collection[str]) -> bool:
    """These come before any GGUF beside them. A config.json alone does not, since GGUF's publishers often add one."""
    return bool(containers.weight_names(filenames)) or containers.ADAPTER_CONFIG_FILE in filenames


def variants_in_folder(folder: Path) -> list[Variant]:
    """Empty for a folder that has other weights. As on the Hub, a quantization may have a subfolder of its own."""
    if has_other_weights(names := containers.list_folder(folder)):
        return []
    subfolders = [name for name in names if _TAG.search(name.upper())]
    names += [f"{each}/{name}" for each in subfolders for name in containers.list_folder(folder / each)]
    sizes = sizes_in(folder, names)
    return variants_in(sizes) or variants_in(sizes, must_be_whole=False)  # reading one then names its missing part


def require_one_model(folder: Path, variants: list[Variant]) -> None:
    if len({variant.model for variant in variants}) > 1:
        names = ", ".join(variant.parts[0] for variant in variants)
        raise BadInputError(f"{folder} holds several models.", f"Give one of its files: {names}.")


def matching(variants: Sequence[Variant], tag: str) -> list[Variant]:
    """Those that a tag or a file's name could mean, whatever its case. The closest spelling wins."""
    wanted = without_ending(tag).upper()
    spellings = (
        [each for each in variants if each.path.upper() == wanted],
        [each for each in variants if each.tag == wanted],
        [each for each in variants if PurePosixPath(each.path).name.upper() == wanted],
        [each for each in variants if each.plain_tag == wanted],
    )
    return next(filter(None, spellings), [])


def best_first(variants: Iterable[Variant]) -> list[Variant]:
    """The common quantizations from the most exact down, then the others by size. Floats gain little on Q8_0."""

    def rank(variant: Variant) -> tuple[int, int]:
        if variant.plain_tag in _BEST_FIRST:
            return _BEST_FIRST.index(variant.plain_tag), -variant.size
        if variant.plain_tag in _FLOATS:
            return len(_BEST_FIRST) + 1, variant.size
        return len(_BEST_FIRST), -variant.size

    return sorted(variants, key=rank)


def usual(variants: Iterable[Variant]) -> Variant:
    """The one to take where there is no plan to go by."""
    ranked = best_first(variants)
    return next((variant for variant in ranked if variant.plain_tag == _USUAL), ranked[0])
