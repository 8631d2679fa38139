"""The layout of the Hugging Face cache, which we share with other programs.

A repository's `blobs/` holds each file under its hash, `snapshots/COMMIT/` links to them by name, `refs/` holds each
branch's commit, and `.no_exist/COMMIT/` has an empty file for each name that the repository is known to lack.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from llama_wizard.checkpoint.containers import INDEX_FILE, WHOLE_FILE
from llama_wizard.errors import UserError
from llama_wizard.files import expand
from llama_wizard.text_files import GENERATION_CONFIG, TEMPLATE_FILE, TOKENIZER_CONFIG, TextFiles

# A model loads without these, but answers differently. Programs that fetch only what they read leave them out.
_EASILY_MISSED = (GENERATION_CONFIG, TOKENIZER_CONFIG, TEMPLATE_FILE)
_OTHER_WEIGHTS = (WHOLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")


def cache_folder() -> Path:
    """Where huggingface_hub keeps it. Until that is imported, its rule is followed here."""
    if folder := getattr(sys.modules.get("huggingface_hub.constants"), "HF_HUB_CACHE", None):
        return Path(folder)
    home = os.environ.get("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")))
    folder = os.environ.get("HF_HUB_CACHE", os.environ.get("HUGGINGFACE_HUB_CACHE", str(Path(home, "hub"))))
    return Path(os.path.expandvars(expand(folder)))


def repository_folder(model: str) -> Path:
    return cache_folder() / f"models--{model.replace('/', '--')}"


def repository_name(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/")


def find_snapshot(model: str, revision: str | None) -> Path | None:
    """The folder of a revision of which anything has been downloaded."""
    repository, commit = repository_folder(model), revision or "main"
    with suppress(OSError, ValueError):
        commit = (repository / "refs" / commit).read_text().strip()
    return next((folder for folder in repository.glob("snapshots/*") if folder.name == commit), None)


def _absence_mark(snapshot: Path, filename: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / filename


def _mark_absent(snapshot: Path, filenames: tuple[str, ...]) -> None:
    for name in filenames:
        if not (snapshot / name).exists():
            with suppress(OSError):  # the cache may be read-only
                _absence_mark(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
                _absence_mark(snapshot, name).touch()


def mark_complete(snapshot: Path) -> None:
    """Records that the repository has no text file that this snapshot lacks, so that a start need not ask."""
    _mark_absent(snapshot, _EASILY_MISSED)


def mark_only_gguf(snapshot: Path) -> None:
    """Records that the repository has no other weights, so that its name alone finds its GGUF files offline."""
    _mark_absent(snapshot, _OTHER_WEIGHTS)


def holds_only_gguf(snapshot: Path) -> bool:
    return all(_absence_mark(snapshot, name).exists() for name in _OTHER_WEIGHTS)


def looks_complete(snapshot: Path) -> bool:
    """False if only the Hub can tell whether another program left a text file out."""
    unknown = [
        name for name in _EASILY_MISSED if not ((snapshot / name).exists() or _absence_mark(snapshot, name).exists())
    ]
    if unknown == [TEMPLATE_FILE]:
        with suppress(UserError):
            return bool(TextFiles(snapshot).templates())  # older models keep it in a JSON file
    return not unknown


def cached_configs() -> dict[str, Path]:
    """Each model in the cache, whoever put it there, with a folder that holds its config.json."""
    configs = sorted(cache_folder().glob("models--*--*/snapshots/*/config.json"))
    return {repository_name(path.parents[2]): path.parent for path in configs if not holds_only_gguf(path.parent)}
