"""Where the files that a distribution names lie on this machine, to mount them or to bundle them."""

from dataclasses import dataclass
from pathlib import Path

from llama_wizard import hub
from llama_wizard.distributions.config import Distribution
from llama_wizard.model_names import is_local
from llama_wizard.providers.protocol import Reporter
from llama_wizard.providers.registry import PROVIDERS


def hub_cache() -> Path:
    return hub.cache_folder()


@dataclass(frozen=True)
class ModelFiles:
    """A model, draft model or adapter, with the provider's field that names it."""

    field: str
    name: str
    revision: str | None

    @property
    def repository(self) -> Path:
        return hub_cache() / f"models--{self.name.replace('/', '--')}"

    def own_folder(self) -> Path | None:
        """None for a Hub id."""
        return Path(self.name) if is_local(self.name) else None

    def snapshot(self) -> Path:
        """The downloaded revision of a Hub id."""
        reference = self.repository / "refs" / (self.revision or "main")
        return self.repository / "snapshots" / (reference.read_text().strip() if reference.exists() else reference.name)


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
