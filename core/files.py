"""Where our state lives, and how files are read and written safely."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from llama_wizard.errors import BadInputError, UserError, describe_os_error

_RECORD_VERSION = 1


def home() -> Path:
    if configured := os.environ.get("LLAMA_WIZARD_HOME"):
        return expand(configured).absolute()
    import platformdirs

    return platformdirs.user_data_path("llama-wizard", appauthor=False)


def expand(path: str) -> Path:
    # Path.expanduser raises for an unknown user; this leaves the text alone.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_folder(path: str) -> bool:
    """False, too, for text that can't be a path: too long, or with a NUL in it."""
    return bool(path) and os.path.isdir(expand(path))  # noqa: PTH112


def is_file(path: str) -> bool:
    return os.path.isfile(expand(path))  # noqa: PTH113


@contextmanager
def replacing(path: Path, *, is_durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that takes `path`'s place only once it is whole and, if it must be durable, on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("x+b") as file:
            yield file
            if is_durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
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
    """For a large file that nobody changes."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def write_record(path: Path, fields: dict[str, Any]) -> None:
    """A small file of our own state."""
    write_text(path, json.dumps({"version": _RECORD_VERSION, **fields}, indent=2))


def read_record(path: Path) -> dict[str, Any]:
    """Empty if it is absent, damaged or of another version."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return fields if isinstance(fields, dict) and fields.pop("version", None) == _RECORD_VERSION else {}
