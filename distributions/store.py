"""The saved distributions, each in a folder of its own under our home."""

import base64
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from llama_wizard.distributions.config import Distribution, is_name
from llama_wizard.distributions.yaml_file import read_distribution, to_yaml
from llama_wizard.errors import BadInputError, UserError, describe_os_error
from llama_wizard.files import home, read_record, replacing, write_record, write_text
from llama_wizard.suggest import nearest

if TYPE_CHECKING:
    from filelock import BaseFileLock

logger = logging.getLogger(__name__)

# Stands in for a distribution's name in the records of the server of several models. No distribution can have it.
FRONT = "@front"

_FILE = "distribution.yaml"
# All else that we keep in a distribution's folder.
BUILDS = "builds"
BUILD_RECORD = "environment.json"
BUILD_LOG = "build.log"
WHEELS = "wheels"
SERVER_RECORD = "server.json"
SERVER_LOG = "server.log"
OLDER_SERVER_LOGS = ("server.log.1", "server.log.2")  # the newer one first
PROOF = "proof.json"
_ROLLBACK = "rollback.json"  # only while an install replaces settings that worked


def _root() -> Path:
    return home() / "distributions"


def folder_of(name: str) -> Path:
    if name == FRONT:
        return home() / FRONT
    assert is_name(name)
    return _root() / name


def path_of(name: str) -> Path:
    return folder_of(name) / _FILE


def names() -> list[str]:
    return sorted(path.parent.name for path in _root().glob(f"*/{_FILE}") if is_name(path.parent.name))


def exists(name: str) -> bool:
    return name in names()


def server_records(name: str) -> tuple[Path, Path]:
    """A server's record, and a spare copy that outlives damage to the distribution's folder."""
    return folder_of(name) / SERVER_RECORD, home() / "servers" / f"{name}.json"


def has_server_record(name: str) -> bool:
    return (name == FRONT or is_name(name)) and any(map(os.path.exists, server_records(name)))


def names_with_server_records() -> list[str]:
    """Some may have lost their distribution file."""
    found = {path.name for path in _root().glob("*")} | {path.stem for path in (home() / "servers").glob("*.json")}
    return sorted(filter(has_server_record, found | {FRONT}))


def did_you_mean(name: str) -> str:
    match = nearest(name, names())
    return f"Did you mean the distribution {match!r}? " if match else ""


def require(name: str) -> Path:
    if not exists(name):
        raise BadInputError(
            f"No distribution is called {name!r}.",
            f"{did_you_mean(name)}`llama list` shows them, and `llama setup` makes one.",
        )
    if (folder_of(name) / _ROLLBACK).exists():
        # A running install holds the lock, and the timeout that then follows is an OSError.
        with suppress(OSError), (lock := _lock(name, "build")).acquire(timeout=0):
            if lock.lock_counter == 1:
                _undo_killed_install(name)
    return path_of(name)


def load(name: str) -> Distribution:
    # The folder's name wins, so that a copied or renamed folder is never saved over its original.
    return read_distribution(require(name)).model_copy(update={"name": name})


def holds(distribution: Distribution) -> bool:
    """Whether exactly these settings are saved under its name."""
    with suppress(UserError):
        return load(distribution.name) == distribution
    return False


def unused_name(name: str) -> str:
    taken = names()
    candidates = (name, *(f"{name}-{number}" for number in range(2, len(taken) + 2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def save(distribution: Distribution) -> Path:
    path = path_of(distribution.name)
    write_text(path, to_yaml(distribution))
    return path


def prepare_rollback(distribution: Distribution) -> None:
    """Keeps the saved file, which `distribution` is about to replace. Hold the lock until `end_rollback`."""
    previous = base64.b64encode(path_of(distribution.name).read_bytes()).decode()
    write_record(folder_of(distribution.name) / _ROLLBACK, {"previous": previous, "attempted": to_yaml(distribution)})


def end_rollback(name: str, restore: bool) -> bool:
    """True if the previous file was put back. A file that the user has edited since then stays."""
    path, record = path_of(name), folder_of(name) / _ROLLBACK
    previous = None
    with suppress(KeyError, AttributeError, TypeError, ValueError, FileNotFoundError):  # absent or damaged
        fields = read_record(record)
        if restore and path.read_bytes() == fields["attempted"].encode():
            previous = base64.b64decode(fields["previous"])
    if previous:
        with replacing(path) as file:
            file.write(previous)
    record.unlink(missing_ok=True)
    return bool(previous)


def _undo_killed_install(name: str) -> None:
    """Call it on first taking the lock: a rollback record that is there then was left by a killed install."""
    if not folder_of(name).is_symlink() and end_rollback(name, restore=True):
        logger.warning("An install of %s did not finish, so its previous settings are back.", name)


def _lock(name: str, purpose: str) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(home() / "locks" / f"{folder_of(name).name}.{purpose}", is_singleton=True)


@contextmanager
def locked(name: str, on_wait: Callable[[], None] = lambda: None, purpose: str = "build") -> Iterator[None]:
    """Keeps other processes from changing it. The lock ends with its holder, who may take it again."""
    lock = _lock(name, purpose)
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        on_wait()
        lock.acquire()
    try:
        if purpose == "build" and lock.lock_counter == 1:
            _undo_killed_install(name)
        yield
    finally:
        lock.release()


def remove(name: str) -> None:
    """Call it once its builds are removed. Files that someone else put in its folder stay."""
    folder = require(name).parent
    try:
        if folder.is_symlink():
            folder.unlink()
            return
        if (folder / WHEELS).is_dir() and not (folder / WHEELS).is_symlink():
            shutil.rmtree(folder / WHEELS)
        files = (BUILD_RECORD, BUILD_LOG, SERVER_RECORD, SERVER_LOG, *OLDER_SERVER_LOGS, PROOF, _ROLLBACK, _FILE)
        for path in (*folder.glob(".*.partial"), *(folder / file for file in files)):
            path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Can't remove {folder}: {describe_os_error(error)}.", "Check its permissions.") from error
    for empty in (folder / BUILDS, folder):
        with suppress(OSError):
            empty.rmdir()
