"""The models that Ollama and LM Studio keep on this machine. They are read in place, and never changed."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llama_wizard.errors import BadInputError
from llama_wizard.gguf.header import part_names
from llama_wizard.other_apps import lm_studio, ollama
from llama_wizard.suggest import nearest

OLLAMA_PREFIX = "ollama:"
LM_STUDIO_PREFIX = "lmstudio:"


@dataclass(frozen=True)
class AppModel:
    """A model in another app's folder."""

    app: str
    name: str  # with its prefix, so that it can mean no other model
    path: Path  # Ollama's manifest, or the GGUF's first part
    size: int  # bytes of weights


def _of_ollama(model: ollama.OllamaModel) -> AppModel:
    return AppModel("Ollama", OLLAMA_PREFIX + model.name, model.files[0], model.weights.stat().st_size)


def _in_ollama() -> Iterator[AppModel]:
    for manifest in ollama.manifests():
        with suppress(BadInputError, OSError):  # naming such a model tells what is wrong with it
            model = ollama.read_model(manifest)
            if "bert" not in model.family:  # these only embed
                yield _of_ollama(model)


def _in_lm_studio() -> Iterator[AppModel]:
    root = lm_studio.folder()
    for path in lm_studio.files(root):
        with suppress(BadInputError, OSError):  # a part is still to come
            parts = [path.with_name(name) for name in part_names(path.name)]
            if path == parts[0]:
                name = LM_STUDIO_PREFIX + path.relative_to(root).as_posix()
                yield AppModel("LM Studio", name, path, sum(part.stat().st_size for part in parts))


def listed() -> list[AppModel]:
    """The whole GGUF models of both apps. Of two with one name, the one that the name finds."""
    by_name: dict[str, AppModel] = {}
    for model in (*_in_ollama(), *_in_lm_studio()):
        by_name.setdefault(model.name.lower(), model)
    return list(by_name.values())


def has_prefix(name: str) -> bool:
    return name.startswith((OLLAMA_PREFIX, LM_STUDIO_PREFIX))


def _absent(name: str, app: str, folders: list[Path]) -> BadInputError:
    problem = f"{app} has no model {name.partition(':')[2]!r} in {' or '.join(map(str, folders))}."
    for folder in folders:
        try:
            os.scandir(folder).close()
        except PermissionError:
            return BadInputError(problem, f"You may not read {folder}. Join its group, and log in again.")
        except (OSError, ValueError):
            continue
    names = [model.name for model in listed() if model.app == app]
    if similar := nearest(name, names):
        return BadInputError(problem, f"Did you mean {similar}?")
    variable = "OLLAMA_MODELS" if app == "Ollama" else "LMSTUDIO_HOME"
    return BadInputError(problem, f"`llama models` lists what is there. Set {variable} if it keeps them elsewhere.")


def _find_in_lm_studio(name: str) -> list[AppModel]:
    """By its path there, its file's name, its repository, or its repository and type as in owner/repo:Q4_K_M."""
    wanted, _, tag = name.lower().removeprefix("hf.co/").partition(":")

    def matches(model: AppModel) -> bool:
        place = model.name.removeprefix(LM_STUDIO_PREFIX).lower()
        repository, file = "/".join(place.split("/")[:2]), model.path.name.lower()
        if tag:
            return wanted == repository and bool(re.search(rf"[-.]{re.escape(tag)}(-\d+-of-\d+)?\.gguf$", file))
        return wanted in (place, repository, file, file.removesuffix(".gguf"))

    return list(filter(matches, _in_lm_studio()))


def find(name: str) -> AppModel | None:
    """A name with a prefix is found or refused. One without is None unless it names exactly one model."""
    if not name.startswith(LM_STUDIO_PREFIX):
        if manifest := ollama.find_manifest(name.removeprefix(OLLAMA_PREFIX)):
            return _of_ollama(ollama.read_model(manifest))
        if has_prefix(name):
            raise _absent(name, "Ollama", ollama.folders())
    found = _find_in_lm_studio(name.removeprefix(LM_STUDIO_PREFIX))
    if len(found) == 1:
        return found[0]
    if not has_prefix(name):
        return None
    if found:
        raise BadInputError(f"{name} names several files.", f"Choose {' or '.join(model.name for model in found)}.")
    raise _absent(name, "LM Studio", [lm_studio.folder()])


def name_of(path: Path) -> str | None:
    """The name of the model at this path, if it is in one of these apps."""
    if ollama.is_manifest(path):
        return OLLAMA_PREFIX + ollama.short_name(path)
    root = lm_studio.folder()
    return LM_STUDIO_PREFIX + path.relative_to(root).as_posix() if path.is_relative_to(root) else None
