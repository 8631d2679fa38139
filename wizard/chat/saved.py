"""Chats on disk: under our home by name, or wherever a path says."""

import json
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


def path_of(name: str) -> Path:
    if name.isprintable() and (name.endswith(_SUFFIX) or Path(name).name != name):
        return expand(name).absolute()
    if not is_name(name):
        raise BadInputError(
            f"{name!r} can't name a chat.", "Use letters, digits and dashes, or give a path such as ./chat.json."
        )
    return _folder() / f"{name}{_SUFFIX}"


def save(chat: SavedChat, path: Path) -> None:
    try:
        with replacing(path) as file:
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
        if isinstance(content, dict) and content.get("version", VERSION) != VERSION:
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
