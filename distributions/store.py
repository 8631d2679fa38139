"""The saved distributions, each in a folder of its own under our home."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llama_wizard.distributions.config import Distribution, is_name
from llama_wizard.distributions.yaml_file import read_distribution, to_yaml
from llama_wizard.errors import BadInputError, UserError, describe_os_error
from llama_wizard.files import home, write_text
from llama_wizard.suggest import nearest

_FILE = "distribution.yaml"
# All else that we keep in a distribution's folder.
BUILDS, BUILD_RECORD, BUILD_LOG, WHEELS = "builds", "environment.json", "build.log", "wheels"
SERVER_RECORD, SERVER_LOG, PROOF = "server.json", "server.log", "proof.json"


def _root() -> Path:
    return home() / "distributions"


def folder_of(name: str) -> Path:
    assert is_name(name)
    return _root() / name


def path_of(name: str) -> Path:
    return folder_of(name) / _FILE


def names() -> list[str]:
    return sorted(path.parent.name for path in _root().glob(f"*/{_FILE}") if is_name(path.parent.name))


def exists(name: str) -> bool:
    return name in names()


def did_you_mean(name: str) -> str:
    match = nearest(name, names())
    return f"Did you mean the distribution {match!r}? " if match else ""


def require(name: str) -> Path:
    if not exists(name):
        raise BadInputError(
            f"No distribution is called {name!r}.",
            f"{did_you_mean(name)}`llama list` shows them, and `llama setup` makes one.",
        )
    return path_of(name)


def load(name: str) -> Distribution:
    # The folder's name wins, so that a copied or renamed folder is never saved over its original.
    return read_distribution(require(name)).model_copy(update={"name": name})


def unused_name(name: str) -> str:
    taken = names()
    candidates = (name, *(f"{name}-{number}" for number in range(2, len(taken) + 2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def save(distribution: Distribution) -> Path:
    path = path_of(distribution.name)
    write_text(path, to_yaml(distribution))
    return path


@contextmanager
def locked(name: str, on_wait: Callable[[], None] = lambda: None, purpose: str = "build") -> Iterator[None]:
    """Keeps other processes from changing it. The lock ends with its holder, who may take it again."""
    from filelock import FileLock, Timeout

    lock = FileLock(home() / "locks" / f"{folder_of(name).name}.{purpose}", is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        on_wait()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def remove(name: str) -> None:
    """After its builds. Files that someone else put in its folder stay."""
    folder = require(name).parent
    try:
        if folder.is_symlink():
            folder.unlink()
            return
        if (folder / WHEELS).is_dir() and not (folder / WHEELS).is_symlink():
            shutil.rmtree(folder / WHEELS)
        files = (BUILD_RECORD, BUILD_LOG, SERVER_RECORD, SERVER_LOG, PROOF, _FILE)
        for path in (*folder.glob(".*.partial"), *(folder / file for file in files)):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Can't remove {folder}: {describe_os_error(error)}.", "Check its permissions.") from error
    for empty in (folder / BUILDS, folder):
        with suppress(OSError):
            empty.rmdir()
