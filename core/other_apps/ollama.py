"""Ollama's models on disk. A manifest names the blobs of a model: its GGUF, and each part of its Modelfile."""

import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from llama_wizard.errors import BadInputError, describe_os_error
from llama_wizard.files import expand, is_file, is_folder

_Content = TypeVar("_Content")

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_MANIFESTS = "manifests"  # holds HOST/NAMESPACE/MODEL/TAG
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LARGEST_TEXT = 2**24  # bytes of a manifest, or of a part of a Modelfile
_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")
_UNIT_FOLDERS = (Path("/usr/lib/systemd/system"), Path("/etc/systemd/system"))


@dataclass(frozen=True)
class OllamaModel:
    """What a manifest and its small blobs say."""

    name: str  # as `ollama list` spells it
    root: Path  # the folder that holds manifests/ and blobs/
    files: tuple[Path, ...]  # all that we read of it, the manifest first
    digest: str  # of the manifest, so it changes with any part of the model
    weights: Path
    family: str
    system: str
    messages: list[dict[str, str]]  # an opening that every chat follows
    parameters: dict[str, Any]
    template: str  # in Go's language
    renderer: str  # names code inside Ollama that takes the template's place


def _chosen_in_app() -> str | None:
    """The desktop app keeps its "Model location" in a database."""
    places = {"darwin": "~/Library/Application Support", "win32": os.environ.get("LOCALAPPDATA")}
    if not (place := places.get(sys.platform)) or not is_file(f"{place}/Ollama/db.sqlite"):
        return None
    import sqlite3

    # Without `immutable`, SQLite would make files beside it.
    address = f"{expand(f'{place}/Ollama/db.sqlite').absolute().as_uri()}?immutable=1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
        return next((str(folder) for (folder,) in database.execute("SELECT models FROM settings") if folder), None)
    return None


def _chosen_for_service() -> str | None:
    """The last OLLAMA_MODELS in the systemd unit and its overrides."""
    units = [folder / "ollama.service" for folder in _UNIT_FOLDERS]
    units += [file for folder in _UNIT_FOLDERS for file in sorted(folder.glob("ollama.service.d/*.conf"))]
    chosen = None
    for unit in units:
        with suppress(OSError, ValueError):
            for line in re.findall(r"^\s*Environment\s*=(.*)", unit.read_text("utf-8"), re.MULTILINE):
                variables = dict(word.partition("=")[::2] for word in shlex.split(line))
                chosen = variables.get("OLLAMA_MODELS", chosen)
    return chosen


def folders() -> list[Path]:
    """Where Ollama may keep models, whether or not they exist."""
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [expand(chosen).absolute()]
    places = [_chosen_in_app(), "~/.ollama/models", _chosen_for_service(), str(_SERVICE_FOLDER)]
    return list(dict.fromkeys(expand(place).absolute() for place in places if place))


def full_name(name: str) -> tuple[str, ...]:
    """Its host, namespace, model and tag. Ollama ignores their case."""
    *place, last = name.lower().split("/")
    model, _, tag = last.partition(":")
    return (*(_HOST, _NAMESPACE)[: max(2 - len(place), 0)], *place, model, tag or _TAG)


def short_name(manifest: Path) -> str:
    host, namespace, model, tag = manifest.parts[-4:]
    place = f"{host}/{namespace}/" if host != _HOST else f"{namespace}/".removeprefix(f"{_NAMESPACE}/")
    return f"{place}{model}:{tag}"


def is_manifest(path: Path) -> bool:
    return path.parts[-5:-4] == (_MANIFESTS,) and is_file(str(path)) and is_folder(str(path.parents[4] / "blobs"))


def manifests() -> Iterator[Path]:
    for folder in folders():
        with suppress(OSError):
            found = sorted((folder / _MANIFESTS).glob("*/*/*/*"))
            yield from (path for path in found if is_manifest(path) and not path.name.startswith("."))


def find_manifest(name: str) -> Path | None:
    wanted = full_name(name)
    return next((path for path in manifests() if full_name(short_name(path)) == wanted), None)


class _Reader:
    """Reads one model's files, and names the model when one is wrong."""

    def __init__(self, manifest: Path) -> None:
        self.name, self.root = short_name(manifest), manifest.parents[4]
        self.files: list[Path] = []

    def damaged(self, fault: str) -> BadInputError:
        return BadInputError(f"Ollama's {self.name} is damaged: {fault}.", "Pull or create it again with Ollama.")

    def blob(self, layer: dict[str, Any]) -> Path:
        if not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
            raise self.damaged("its manifest has a bad digest")
        path = self.root / "blobs" / f"sha256-{digest[1]}"
        if not is_file(str(path)):
            raise self.damaged(f"{path} is missing")
        return path

    def text(self, path: Path) -> str:
        self.files.append(path)
        try:
            if path.stat().st_size > _LARGEST_TEXT:
                raise self.damaged(f"{path} is too large")
            return path.read_bytes().decode("utf-8", "replace")
        except OSError as error:
            problem = f"Can't read {path}: {describe_os_error(error)}."
            raise BadInputError(problem, "Check the permissions of Ollama's folder.") from error

    def parsed(self, text: str, kind: type[_Content], what: str) -> _Content:
        with suppress(ValueError, RecursionError):
            if isinstance(content := json.loads(text or "null") or kind(), kind):
                return content
        raise self.damaged(f"{what} can't be read")


def _weights(reader: _Reader, layers: dict[str, dict[str, Any]], config: dict[str, Any]) -> Path:
    subject = f"Ollama's {reader.name}"
    if config.get("remote_host"):
        raise BadInputError(f"{subject} runs in the cloud, and has no weights here.", "Choose a local model.")
    if "tensor" in layers:
        raise BadInputError(f"{subject} is stored for MLX, and is no GGUF.", "Choose another tag of it.")
    if "adapter" in layers:
        problem = f"{subject} has an ADAPTER, and llama-wizard reads no adapter in GGUF."
        raise BadInputError(problem, "Run its base model, and give the adapter's PEFT folder with --adapter.")
    if "model" not in layers:
        raise reader.damaged("its manifest names no weights")
    return reader.blob(layers["model"])


def read_model(manifest: Path) -> OllamaModel:
    """Refuses a model that is damaged, or is not one whole GGUF."""
    reader = _Reader(manifest)
    written = reader.text(manifest)
    content = reader.parsed(written, dict, "its manifest")
    listed = content.get("layers") or []
    if not isinstance(listed, list) or not all(isinstance(layer, dict) for layer in listed):
        raise reader.damaged("its manifest can't be read")
    # As in Ollama, the last layer of a kind counts.
    layers = {str(layer.get("mediaType")).removeprefix(_LAYER): layer for layer in listed}
    if isinstance(content.get("config"), dict) and content["config"].get("digest"):
        layers["config"] = content["config"]

    def text(kind: str) -> str:
        return reader.text(reader.blob(layers[kind])) if kind in layers else ""

    config = reader.parsed(text("config"), dict, "its config")
    weights = _weights(reader, layers, config)
    messages = reader.parsed(text("messages"), list, "its messages")
    if not all(isinstance(message, dict) for message in messages):
        raise reader.damaged("its messages can't be read")
    parameters = reader.parsed(text("params"), dict, "its parameters")
    system, template = text("system"), text("template") or text("prompt")
    return OllamaModel(
        name=reader.name,
        root=reader.root,
        files=tuple(dict.fromkeys([*reader.files, weights])),
        digest=hashlib.sha256(written.encode()).hexdigest(),
        weights=weights,
        family=str(config.get("model_family") or ""),
        system=system,
        messages=[{key: str(message.get(key) or "") for key in ("role", "content")} for message in messages],
        parameters=parameters,
        template=template,
        renderer=str(config.get("renderer") or ""),
    )
