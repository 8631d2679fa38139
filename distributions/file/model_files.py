"""Where the files that a distribution names lie on this machine, to mount them or to bundle them."""

from dataclasses import dataclass
from pathlib import Path

from llama_wizard import hub
from llama_wizard.distributions.config import Distribution
from llama_wizard.gguf.header import part_files
from llama_wizard.gguf.names import has_suffix
from llama_wizard.model_names import is_local, split_tag
from llama_wizard.other_apps import ollama
from llama_wizard.providers.protocol import Reporter
from llama_wizard.providers.registry import PROVIDERS


def hub_cache() -> Path:
    return hub.cache_folder()


@dataclass(frozen=True)
class Contents:
    """The files of one model, wherever its name leads, and how they must lie to be read somewhere else."""

    folder: Path
    files: list[Path]  # within the folder
    entry: str | None = None  # the file that stands for the model. None if the whole folder does.

    def by_place(self) -> dict[str, Path]:
        return {file.relative_to(self.folder).as_posix(): file for file in self.files}


def _local_contents(path: Path) -> Contents:
    if ollama.is_manifest(path):
        model = ollama.read_model(path)
        return Contents(model.root, list(model.files), path.relative_to(model.root).as_posix())
    if has_suffix(path.name) and not path.is_dir():
        return Contents(path.parent, part_files(path), path.name)
    return Contents(path.parent, [path], path.name) if path.is_file() else Contents(path, files_in(path))


@dataclass(frozen=True)
class ModelFiles:
    """A model, draft model or adapter, with the provider's field that names it."""

    field: str
    name: str
    revision: str | None

    @property
    def is_own(self) -> bool:
        """Whether it is named by a path, and not by a Hub id."""
        return is_local(self.name)

    @property
    def repository(self) -> Path:
        return hub_cache() / f"models--{split_tag(self.name)[0].replace('/', '--')}"

    def snapshot(self) -> Path:
        """The downloaded revision of a Hub id."""
        reference = self.repository / "refs" / (self.revision or "main")
        return self.repository / "snapshots" / (reference.read_text().strip() if reference.exists() else reference.name)

    def contents(self) -> Contents:
        """A GGUF model comes alone, without the other models in its folder. A Hub model must be on disk."""
        if self.is_own:
            return _local_contents(Path(self.name))
        if download := hub.find_download(self.name, self.revision):
            return Contents(download.snapshot, download.files, download.variant.parts[0])
        return Contents(self.snapshot(), [file for file in files_in(self.snapshot()) if not has_suffix(file.name)])


def named_by(distribution: Distribution) -> list[ModelFiles]:
    provider = distribution.provider
    return [
        ModelFiles(field, name, getattr(provider, "revision", None) if field == "model" else None)
        for field in PROVIDERS[provider.type].model_fields
        if (name := getattr(provider, field, None))
    ]


def repair(distribution: Distribution, reporter: Reporter) -> None:
    """Mends what is already downloaded. It comes before any check, which a damaged config or header would fail."""
    for files in named_by(distribution):
        hub.repair(files.name, files.revision, reporter.progress, reporter.warn)


def files_in(folder: Path) -> list[Path]:
    """Every file but the hidden ones, such as a clone's second copy of the weights."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
