"""Chats on disk: under our home by name, or wherever a path says."""

import json
import os
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llama_wizard.distributions.config import is_name
from llama_wizard.errors import BadInputError, UserError, describe_os_error
from llama_wizard.files import expand, home, is_file, replacing
from llama_wizard.suggest import advise
from llama_wizard.wizard.chat.conversation import Turn

VERSION = 1
_SUFFIX = ".json"
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}  # opening, and closing


@dataclass(frozen=True)
class SavedChat:
    version: int
    model: str
    system: str | None
    settings: dict[str, Any]
    turns: list[Turn]


def _folder() -> Path:
    return home() / "chats"


def names() -> list[str]:
    return sorted(path.stem for path in _folder().glob(f"*{_SUFFIX}") if is_name(path.stem))


def _unquoted(typed: str) -> str:
    """Reads a path that is quoted, or escaped as a terminal does for a dragged file. Any other stays as typed."""
    if len(typed) > 1 and _QUOTES.get(typed[0]) == typed[-1] and typed[-1] not in typed[1:-1]:
        return typed[1:-1]
    words = []
    with suppress(ValueError):
        words = shlex.split(typed)
    if typed[0] in _QUOTES:
        if len(words) != 1 or words[0] == typed:
            raise BadInputError(f"The quotes in {typed} don't enclose one path.", "Put one pair around the whole path.")
        return words[0]
    is_escaped = len(words) == 1 and "\\" in typed and os.name == "posix"
    if is_escaped and not is_file(typed) and (is_file(words[0]) or "\\ " in typed):
        return words[0]
    return typed


def _as_path(name: str) -> Path:
    path = expand(name)
    if "\0" in name or name.endswith(("/", os.sep)):
        raise BadInputError(f"{name!r} can't be the name of a file.", "Give a path such as ./chat.json.")
    first, *others = path.parts or ("",)
    if name.startswith("~") and first.startswith("~") and others and not Path(first).is_dir():
        raise BadInputError(f"There is no user called {first[1:]!r}.", "For your own home folder, start with ~/.")
    return path.absolute()


def path_of(typed: str) -> Path:
    name = _unquoted(typed)
    if name.endswith(_SUFFIX) or "/" in name or os.sep in name:
        return _as_path(name)
    if not is_name(name):
        raise BadInputError(
            f"{name!r} can't name a chat.", "Use letters, digits and dashes, or give a path such as ./chat.json."
        )
    return _folder() / f"{name}{_SUFFIX}"


def identity(path: Path) -> tuple[int, int, int] | None:
    """The same by any link to a file, and different once something has written to it. None if there is no file."""
    if not is_file(str(path)):
        return None
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def save(chat: SavedChat, path: Path) -> None:
    try:
        with replacing(path) as file:
            with suppress(OSError):  # FAT and some network disks have no permissions
                Path(file.name).chmod(0o600)
            file.write(json.dumps(asdict(chat), indent=2).encode() + b"\n")
    except OSError as error:
        raise UserError(f"Can't write {path}: {describe_os_error(error)}.", "Give /save another path.") from error


def load(name: str) -> SavedChat:
    path, fix = path_of(name), "Give a file that /save wrote."
    if not is_file(str(path)):
        raise BadInputError(f"There is no chat {name!r}.", advise(name, names()) if names() else "/save makes one.")
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and str(content.get("version", VERSION)) != str(VERSION):
            raise BadInputError(f"{path} has version {content['version']!r}.", "It needs a newer llama-wizard.")
        return TypeAdapter(SavedChat).validate_python(content)
    except OSError as error:
        raise BadInputError(f"Can't read {path}: {describe_os_error(error)}.", fix) from error
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the whole"
        raise BadInputError(f"{path} is not a saved chat ({place}: {fault['msg']}).", fix) from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is not valid JSON: {error}.", fix) from error
