"""A distribution's built environments. A new build takes the old one's place only once it has generated a token."""

import hashlib
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from llama_wizard import __version__
from llama_wizard.distributions import store
from llama_wizard.distributions.build import own_package
from llama_wizard.distributions.build.builder import LOCK_FILE, Builder
from llama_wizard.distributions.build.containers import Image
from llama_wizard.distributions.build.image import ImageBuilder
from llama_wizard.distributions.build.prefix import CondaBuilder, VenvBuilder, python_in
from llama_wizard.distributions.build.recipe import Pins, Recipe, parse_pins
from llama_wizard.distributions.build.steps import Step, Watcher, run_steps
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environment_config import CondaEnvironment, VenvEnvironment
from llama_wizard.errors import UserError
from llama_wizard.files import read_record, write_record

_ID = re.compile(r"[0-9a-f]{12}")


@dataclass(frozen=True)
class Build:
    """The record of one built environment."""

    name: str
    id: str
    type: str
    provider: str
    fingerprint: str
    product: str  # the digest of the llama-wizard inside
    product_version: str
    is_for_gpu: bool
    run_args: list[str]

    @property
    def folder(self) -> Path:
        return store.folder_of(self.name) / store.BUILDS / self.id

    @property
    def image(self) -> Image | None:
        return Image.of_build(self.folder)

    def is_intact(self) -> bool:
        """False once its image has been pruned, or the Python behind its venv removed."""
        if self.type == "docker":
            return bool(self.image and self.image.exists())
        return python_in(self.folder).exists()

    def pins(self) -> Pins:
        return parse_pins((self.folder / LOCK_FILE).read_text("utf-8"))

    def outdated_reason(self, distribution: Distribution) -> str | None:
        if self.fingerprint != _fingerprint(distribution):
            return "was built for other settings or hardware"
        if self.product != own_package.digest():
            return f"holds another llama-wizard ({self.product_version}, {self.product[:8]}) than this one"
        return None


def current(name: str) -> Build | None:
    with suppress(TypeError):
        build = replace(Build(**read_record(store.folder_of(name) / store.BUILD_RECORD)), name=name)
        if _ID.fullmatch(build.id) and build.is_intact():
            return build
    return None


def is_up_to_date(distribution: Distribution) -> bool:
    if distribution.environment.type == "current":
        return True
    build = current(distribution.name)
    return build is not None and build.outdated_reason(distribution) is None


def wheelhouse_for(distribution: Distribution) -> Path:
    """Where a bundle's wheels are kept, so that later builds need no network either."""
    return store.folder_of(distribution.name) / store.WHEELS / Recipe.of(distribution).fingerprint


def _bundled_pins(distribution: Distribution) -> Pins | None:
    lock = wheelhouse_for(distribution) / LOCK_FILE
    return parse_pins(lock.read_text("utf-8")) if lock.exists() else None


def _fingerprint(distribution: Distribution) -> str:
    """A newer bundle calls for a new build too."""
    parts = (Recipe.of(distribution).fingerprint, _bundled_pins(distribution))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def builder_for(distribution: Distribution, wheelhouse: Path | None = None) -> Builder:
    recipe, root = Recipe.of(distribution), store.folder_of(distribution.name)
    match recipe.environment:
        case VenvEnvironment() as settings:
            if pins := _bundled_pins(distribution):
                recipe, wheelhouse = replace(recipe, locked=pins), wheelhouse_for(distribution)
            return VenvBuilder(recipe, root, settings, wheelhouse=wheelhouse)
        case CondaEnvironment() as settings:
            return CondaBuilder(recipe, root, settings)
        case settings:
            return ImageBuilder(recipe, settings, root, distribution)


def planned(distribution: Distribution) -> Build:
    recipe = Recipe.of(distribution)
    return Build(
        distribution.name,
        uuid.uuid4().hex[:12],
        recipe.environment.type,
        recipe.provider,
        _fingerprint(distribution),
        own_package.digest(),
        __version__,
        recipe.is_for_gpu,
        list(getattr(recipe.environment, "run_args", ())),
    )


def make(distribution: Distribution, builder: Builder, watcher: Watcher, prove: Callable[[Build], None]) -> Build:
    """Call it with the distribution locked, and the builder checked."""
    build, root = planned(distribution), store.folder_of(distribution.name)
    try:
        build.folder.mkdir(parents=True)
        last = Step("Trying the model in the new environment", action=lambda: prove(build))
        run_steps([*builder.steps(build.folder), last], root / store.BUILD_LOG, watcher)
        write_record(root / store.BUILD_RECORD, asdict(build))
    finally:
        prune(distribution.name)
    return build


def _is_in_use(folder: Path) -> bool:
    import psutil

    commands = (process.info["cmdline"] for process in psutil.process_iter(["cmdline"]))
    return any(command and Path(command[0]).is_relative_to(folder) for command in commands)


def _folders(name: str) -> list[Path]:
    folders = (store.folder_of(name) / store.BUILDS).glob("*")
    return [folder for folder in folders if _ID.fullmatch(folder.name) and not folder.is_symlink()]


def _delete(folder: Path) -> None:
    if image := Image.of_build(folder):
        image.remove()
        if not any(Image.of_build(other) for other in folder.parent.iterdir() if other != folder):
            image.engine.perform("volume", "rm", image.volume)
    shutil.rmtree(folder)


def prune(name: str) -> None:
    """Deletes failed, killed and replaced builds. One that is still running waits for the next time."""
    kept = read_record(store.folder_of(name) / store.BUILD_RECORD).get("id")
    for folder in _folders(name):
        if folder.name != kept and not _is_in_use(folder):
            with suppress(OSError, UserError):
                _delete(folder)


def remove_all(name: str) -> None:
    if any(map(_is_in_use, _folders(name))):
        raise UserError(f"The environment of {name} is in use.", "End its chats and servers first.")
    for folder in _folders(name):
        _delete(folder)
    (store.folder_of(name) / store.BUILD_RECORD).unlink(missing_ok=True)
