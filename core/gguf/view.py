"""A small folder that stands for a GGUF file wherever a model's folder is read.

It has the config and the text files that the header implies, and a list of where the tensors lie. Views are
disposable: one that is stale or incomplete is made again.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from llama_wizard import __version__
from llama_wizard.architecture import spec_from
from llama_wizard.checkpoint.containers import CONFIG_FILE
from llama_wizard.checkpoint.gguf_tensors import VIEW_FILE
from llama_wizard.errors import BadInputError
from llama_wizard.files import home, read_record, write_record, write_text
from llama_wizard.gguf import text
from llama_wizard.gguf.config import config_of, read_settings
from llama_wizard.gguf.header import Header, part_files, read_header
from llama_wizard.gguf.mapping import map_tensors
from llama_wizard.gguf.settings import USE_ANOTHER_PROGRAM
from llama_wizard.other_apps import ollama

_VERSION = 1  # of what a view holds


def _folder_for(*identity: str) -> Path:
    """Each release has its own, since built environments keep theirs and share our home."""
    key = repr((__version__, _VERSION, text.VERSION, identity))
    return home() / "gguf" / hashlib.sha256(key.encode()).hexdigest()[:20]


def _stamp(files: list[Path]) -> list[list[int]] | None:
    """Changes when one of the files does. None if one is missing."""
    try:
        return [[stat.st_size, stat.st_mtime_ns, stat.st_ino] for stat in (file.stat() for file in files)]
    except OSError:
        return None


def _is_current(folder: Path, stamp: object) -> bool:
    record = read_record(folder / VIEW_FILE)
    return bool(record) and record["stamp"] == stamp and all((folder / name).is_file() for name in record["names"])


def _describe(header: Header, has_weights: bool) -> tuple[str, dict[str, Any]]:
    """The text of config.json, and the fields of the view's record."""
    settings = read_settings(header, has_weights)
    config = config_of(settings)
    spec = spec_from(config, str(header.file))
    if spec.fallback:  # transformers would need the original checkpoint
        raise BadInputError(f"{header.file} can't be run, since {spec.fallback}.", USE_ANOTHER_PROGRAM)
    return json.dumps(config, indent=2), {
        "files": [str(file) for file in header.files],
        "is_for_planning": not has_weights,
        "tensors": [tensor.as_json() for tensor in map_tensors(settings, spec)],
    }


def _write(folder: Path, contents: dict[str, str], record: dict[str, Any]) -> Path:
    """The record comes last, so that having it means having the rest. Two processes at once write the same."""
    for name, content in contents.items():
        write_text(folder / name, content)
    for file in folder.iterdir():
        if file.name not in (*contents, VIEW_FILE) and not file.name.endswith(".partial"):
            with suppress(OSError):
                file.unlink()
    write_record(folder / VIEW_FILE, record | {"names": list(contents)})
    return folder


def view_of(path: Path) -> Path:
    """For a GGUF file, any part of a split one, or the manifest of an Ollama model. Only a new view reads the header.

    Give a link as it is: in the Hugging Face cache, only links have the parts' names.
    """
    path = path.absolute()
    model = ollama.read_model(path) if ollama.is_manifest(path) else None
    files = part_files(model.weights if model else path)
    sources = [path, *files] if model else files
    folder, stamp = _folder_for(str(sources[0])), _stamp(sources)
    if stamp and _is_current(folder, stamp):
        return folder
    header = read_header(files[0])
    config, record = _describe(header, has_weights=True)
    contents = text.text_files(header.metadata, str(header.file), model) | {CONFIG_FILE: config}
    return _write(folder, contents, record | {"stamp": stamp})


def find_remote_view(identity: str) -> Path | None:
    folder = _folder_for("remote", identity)
    return folder if _is_current(folder, None) else None


def remote_view(header: Header, identity: str) -> Path:
    """For planning a model that is not downloaded. `identity` must change when its files do."""
    config, record = _describe(header, has_weights=False)
    text.check_vocabulary(header.metadata, str(header.file))
    return _write(_folder_for("remote", identity), {CONFIG_FILE: config}, record | {"stamp": None})
