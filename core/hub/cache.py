"""The layout of the Hugging Face cache, which we share with other programs.

A repository's `blobs/` holds each file under its hash, `snapshots/COMMIT/` links to them by name, `refs/` holds each
branch's commit, and `.no_exist/COMMIT/` has an empty file for each name that the repository is known to lack.
"""

import os
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llama_wizard.errors import UserError
from llama_wizard.files import expand
from llama_wizard.model_names import is_local
from llama_wizard.text_files import GENERATION_CONFIG, TEMPLATE_FILE, TOKENIZER_CONFIG, TextFiles

# A model loads without these, but answers differently. Programs that fetch only what they read leave them out.
_EASILY_MISSED = (GENERATION_CONFIG, TOKENIZER_CONFIG, TEMPLATE_FILE)


def cache_folder() -> Path:
    """Where huggingface_hub keeps it. Until that is imported, its rule is followed here."""
    if folder := getattr(sys.modules.get("huggingface_hub.constants"), "HF_HUB_CACHE", None):
        return Path(folder)
    home = os.environ.get("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")))
    folder = os.environ.get("HF_HUB_CACHE", os.environ.get("HUGGINGFACE_HUB_CACHE", str(Path(home, "hub"))))
    return Path(os.path.expandvars(expand(folder)))


def repository_folder(model: str) -> Path:
    return cache_folder() / f"models--{model.replace('/', '--')}"


def find_snapshot(model: str, revision: str | None) -> Path | None:
    """The folder of a revision of which anything has been downloaded."""
    repository, commit = repository_folder(model), revision or "main"
    with suppress(OSError, ValueError):
        commit = (repository / "refs" / commit).read_text().strip()
    return next((folder for folder in repository.glob("snapshots/*") if folder.name == commit), None)


def _absence_mark(snapshot: Path, filename: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / filename


def mark_complete(snapshot: Path) -> None:
    """Records that the repository has no text file that this snapshot lacks, so that a start need not ask."""
    for name in _EASILY_MISSED:
        if not (snapshot / name).exists():
            with suppress(OSError):  # the cache may be read-only
                _absence_mark(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
                _absence_mark(snapshot, name).touch()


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
    return {path.parents[2].name.removeprefix("models--").replace("--", "/"): path.parent for path in configs}


def downloaded_bytes(model: str) -> int:
    """What a Hub model takes in the cache, over all of its revisions."""
    if is_local(model):
        return 0
    files = {path.resolve() for path in repository_folder(model).rglob("*") if path.is_file()}
    return sum(file.stat().st_size for file in files)


def delete_download(model: str) -> None:
    from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir()
    ours = frozenset(repo for repo in cache.repos if repo.repo_type == "model" and repo.repo_id == model)
    commits = [revision.commit_hash for repo in ours for revision in repo.revisions]
    # A duplicate of a repository has the same commits, and would be deleted with it.
    replace(cache, repos=ours).delete_revisions(*commits).execute()
    if repository_folder(model).exists():  # a download that was cut short belongs to no revision
        shutil.rmtree(repository_folder(model))
