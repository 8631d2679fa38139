"""Where our state lives, and how files are read and written safely."""

import errno
import glob
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from llama_wizard.errors import BadInputError, UserError, describe_os_error

_RECORD_VERSION = 1
_LONGEST_STEM = 200  # bytes of a name that go into its partial file's name, which may have 255


def home() -> Path:
    if configured := os.environ.get("LLAMA_WIZARD_HOME"):
        return expand(configured).absolute()
    import platformdirs

    return platformdirs.user_data_path("llama-wizard", appauthor=False)


def expand(path: str) -> Path:
    """Expands ~ and ~user. As in a shell, an unknown user leaves the text as it is."""
    return Path(path if "\0" in path else os.path.expanduser(path))  # noqa: PTH111


def is_folder(path: str) -> bool:
    """False, too, for text that can't be a path: too long, or with a NUL in it."""
    return bool(path) and os.path.isdir(expand(path))  # noqa: PTH112


def is_file(path: str) -> bool:
    return os.path.isfile(expand(path))  # noqa: PTH113


@contextmanager
def _marked_in_use(path: Path) -> Iterator[bool]:
    """Locks a file or folder. Yields False if another process has it, or if this file system has no locks.

    The system releases the lock however its holder ends, so it tells work in progress from what a kill left.
    """
    with ExitStack() as cleanup:
        is_ours = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY)
                cleanup.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = True
        yield is_ours


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Removes the partial files and folders of killed runs. An empty one may be too new to be locked yet."""
    for path in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):
            has_content = any(path.iterdir()) if path.is_dir() else path.stat().st_size > 0
            if not has_content or path.is_symlink():
                continue
            with _marked_in_use(path) as is_abandoned:
                if is_abandoned and path.is_dir():
                    shutil.rmtree(path)
                elif is_abandoned:
                    path.unlink()


def _new_partial(folder: Path, name: str) -> Path:
    prefix = f".{os.fsdecode(os.fsencode(name)[:_LONGEST_STEM])}."
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder, prefix)
    return folder / f"{prefix}{os.urandom(4).hex()}.partial"


@contextmanager
def scratch_folder(parent: Path, name: str) -> Iterator[Path]:
    """A private temporary folder. If we are killed, the next one with the same parent and name removes it."""
    folder = _new_partial(parent, name)
    try:
        folder.mkdir(mode=0o700)
        with _marked_in_use(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _permissions_to_keep(path: Path) -> int | None:
    """None for a new file. Refuses what a new file must not replace: a folder, a FIFO or a device."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "a pipe, socket or device"
        raise OSError(errno.EINVAL, f"It is {kind}, not a regular file", str(path))
    return stat.S_IMODE(mode)


@contextmanager
def replacing(path: Path, *, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that takes `path`'s place only once it is whole and, if it must be durable, on disk.

    A symbolic link stays a link: the file that it leads to is replaced, and keeps its permissions.
    """
    permissions = _permissions_to_keep(path)
    target = Path(os.path.realpath(path))
    partial = _new_partial(target.parent, target.name)
    try:
        with partial.open("x+b") as file, _marked_in_use(partial):
            if permissions is not None:
                with suppress(OSError):  # FAT and some network disks have no permissions
                    partial.chmod(permissions)
            yield file
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
            file.close()  # Windows can't rename an open file
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    try:
        with replacing(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise UserError(
            f"Can't write {path}: {describe_os_error(error)}.",
            "Check the folder's permissions and free space, or set LLAMA_WIZARD_HOME to another folder.",
        ) from error


def read_model_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """One of a model's JSON files. An optional file that is absent reads as empty."""
    if not required and not path.exists():
        return {}
    fix = "Download or copy the model again."
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInputError(f"Can't read {path}: {describe_os_error(error)}.", fix) from error
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is not valid JSON: {error}.", fix) from error
    if not isinstance(content, dict):
        raise BadInputError(f"{path} does not hold a JSON object.", fix)
    return content


def link_or_copy(source: Path, target: Path) -> None:
    """Makes a hard link where it can, so use it only for a file that nobody changes."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def write_record(path: Path, fields: dict[str, Any]) -> None:
    """Writes a record: a small, versioned JSON file of our own state."""
    write_text(path, json.dumps({"version": _RECORD_VERSION, **fields}, indent=2))


def read_record(path: Path) -> dict[str, Any]:
    """Empty if it is absent, damaged or of another version."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and fields.pop("version", None) == _RECORD_VERSION else {}
