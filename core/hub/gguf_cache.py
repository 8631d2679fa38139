"""The GGUF models that are on disk: downloads, whoever made them, and the user's own files. No network is used."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llama_wizard import other_apps
from llama_wizard.files import is_file
from llama_wizard.gguf import names
from llama_wizard.gguf.names import Variant
from llama_wizard.hub.cache import cache_folder, find_snapshot, holds_only_gguf, repository_folder, repository_name
from llama_wizard.model_names import is_local, split_tag


@dataclass(frozen=True)
class Download:
    """A GGUF model of which every part is in the cache."""

    snapshot: Path
    variant: Variant

    @property
    def files(self) -> list[Path]:
        return self.variant.files_in(self.snapshot)


def _snapshots(repository: str, revision: str | None) -> list[Path]:
    """Downloading a second quantization may move `main` on, and the first must still be found."""
    current, folder = find_snapshot(repository, revision), repository_folder(repository)
    earlier = []
    if revision is None:
        with suppress(OSError, ValueError):
            named = {file.read_text().strip() for file in folder.glob("refs/**/*") if file.is_file()}
            unnamed = [snapshot for snapshot in folder.glob("snapshots/*") if snapshot.name not in named]
            earlier = sorted(unnamed, key=lambda snapshot: snapshot.stat().st_mtime, reverse=True)
    return [current, *earlier] if current else earlier


def _sizes(snapshot: Path) -> dict[str, int]:
    return names.sizes_in(snapshot, (file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")))


def downloads_of(repository: str, revision: str | None) -> list[Download]:
    """Each file name once, at its newest commit."""
    found: dict[str, Download] = {}
    sizes: dict[str, int] = {}
    for snapshot in _snapshots(repository, revision):
        own = _sizes(snapshot)
        for variant in names.variants_in(own):
            if found.setdefault(variant.path, Download(snapshot, variant)).snapshot == snapshot:
                sizes |= {part: own[part] for part in variant.parts}
    # A label must differ from those in the other snapshots too.
    return [Download(found[variant.path].snapshot, variant) for variant in names.variants_in(sizes)]


def find_download(model: str, revision: str | None) -> Download | None:
    """A name with no tag counts only if its repository is known to have no other weights."""
    if is_local(model):
        return None
    repository, tag = split_tag(model)
    if not tag and not ((snapshot := find_snapshot(repository, revision)) and holds_only_gguf(snapshot)):
        return None
    downloads = {download.variant: download for download in downloads_of(repository, revision)}
    if not tag:
        return downloads[names.usual(downloads)] if downloads else None
    meant = names.matching(list(downloads), tag)
    return downloads[meant[0]] if len(meant) == 1 else None


def find_gguf(model: str, revision: str | None = None) -> Path | None:
    """The model's GGUF file, or Ollama's manifest of it. None if it has none on disk."""
    if not is_local(model):
        return download.files[0] if (download := find_download(model, revision)) else None
    if is_file(model):
        return Path(model)
    if variants := names.variants_in_folder(Path(model)):
        names.require_one_model(Path(model), variants)
        return Path(model, names.usual(variants).parts[0])
    return None


def _cached_ggufs() -> list[str]:
    """Each as `owner/repository:TAG`."""
    repositories = map(repository_name, sorted(cache_folder().glob("models--*--*")))
    return [f"{name}:{download.variant.label}" for name in repositories for download in downloads_of(name, None)]


def stored_files(model: str) -> list[Path]:
    """The parts of `owner/repository:TAG` that are in the cache, at any revision."""
    repository, tag = split_tag(model)
    held = {snapshot: _sizes(snapshot) for snapshot in repository_folder(repository).glob("snapshots/*")}
    sizes = {name: size for own in held.values() for name, size in own.items()}
    meant = names.matching(names.variants_in(sizes, must_be_whole=False), tag)
    parts = meant[0].parts if len(meant) == 1 else ()
    return [snapshot / part for snapshot, own in held.items() for part in parts if part in own]


def ggufs_on_disk() -> list[str]:
    """The names of the GGUF downloads, and of Ollama's and LM Studio's models. Some may be models that we can't run."""
    return [*_cached_ggufs(), *(str(model.path) for model in other_apps.listed())]
