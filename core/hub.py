"""Finds a model's files on disk, and downloads the missing ones into the Hugging Face cache."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from llama_wizard import checkpoint
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.files import is_file, is_folder
from llama_wizard.model_names import catalogue_entry, did_you_mean, is_local
from llama_wizard.units import format_bytes

# Called with a task's name, the amount done and the total, if that is known.
Progress = Callable[[str, int, int | None], None]

TOKENIZER_FILE = "tokenizer.json"
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    TOKENIZER_FILE,
)
# Fetched only in place of tokenizer.json.
OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model")
_LISTING_TIMEOUT_SECONDS = 15


class ModelNotFoundError(BadInputError):
    """The Hub has no such model, or hides it from this user."""


class ModelUnreachableError(UserError):
    """The model may well exist, but can't be fetched now."""


class ModelGatedError(ModelUnreachableError):
    """The model's licence has to be accepted first."""


def ignore_progress(task: str, done: int, total: int | None) -> None:
    pass


def _hub_failure(error: Exception, model: str, revision: str | None) -> UserError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    entry = catalogue_entry(model)
    if isinstance(error, errors.GatedRepoError) or (status in (401, 403) and entry and entry.gated):
        return ModelGatedError(
            f"{model} is gated, and the Hub refused access.",
            f"Accept its licence at https://huggingface.co/{model}, then run `hf auth login` or set HF_TOKEN.",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelNotFoundError(f"{model} has no revision {revision!r}.", "Give a branch, a tag or a commit.")
    if isinstance(error, errors.EntryNotFoundError) and status == 404:
        return UserError(
            f"The Hub lacks a file that {model} needs.",
            "Try again later, or choose another revision or copy of the model.",
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return ModelNotFoundError(
            f"The Hub has no model {model}.",
            f"{did_you_mean(model)}Check the spelling. If it is private, run `hf auth login` or set HF_TOKEN.",
        )
    if status in (401, 403):
        return ModelUnreachableError(
            f"The Hub refused access to {model} (HTTP {status}).",
            "Check the model's name, that your token may read it (`hf auth whoami`), and any proxy's rules.",
        )
    if constants.HF_HUB_OFFLINE:
        return ModelUnreachableError(
            f"{model} is not on disk, and HF_HUB_OFFLINE forbids downloading it.",
            "Unset HF_HUB_OFFLINE, or give a folder that holds the model.",
        )
    if (isinstance(error, OSError) and error.errno and error.filename) or getattr(error, "errno", None) == errno.ENOSPC:
        return MachineError(
            f"Can't store {model}: {error}.",
            "Free some space, or set HF_HOME to a folder that you can write to.",
        )
    # Only the error's type: its text can hold a signed URL or a proxy's password.
    cause = f"HTTP {status}" if status else type(error).__name__
    return ModelUnreachableError(
        f"Can't reach the Hub to fetch {model} ({cause}).",
        "Check the network, HTTPS_PROXY and HF_ENDPOINT, then try again. Finished files are kept.",
    )


@contextmanager
def _talking_to_hub(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the HTTP and Xet clients beneath raise types of their own
        raise _hub_failure(error, model, revision) from error


def _folder_with_config(model: str, revision: str | None) -> Path | None:
    if is_local(model):
        if not is_file(f"{model}/config.json"):
            problem = f"{model} has no config.json." if is_folder(model) else f"There is no folder {model}."
            raise BadInputError(problem, "Give the folder that holds config.json and model.safetensors.")
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    with _talking_to_hub(model, revision):
        config = try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def find_on_disk(model: str, revision: str | None = None) -> Path | None:
    """The model's folder if nothing needs downloading. Never uses the network."""
    folder = _folder_with_config(model, revision)
    if folder is None or is_local(model):
        return folder
    has_tokenizer = any((folder / name).exists() for name in (TOKENIZER_FILE, *OLDER_TOKENIZER_FILES))
    return folder if has_tokenizer and all(file.exists() for file in checkpoint.weight_files(folder)) else None


def _list_files(model: str, revision: str | None) -> dict[str, int | None]:
    from huggingface_hub import model_info

    # Unlike a download this is not retried, so being offline is noticed at once.
    info = model_info(model, revision=revision, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
    sizes = {file.rfilename: file.size for file in info.siblings or ()}
    checkpoint.require_safetensors(model, list(sizes))
    if "config.json" not in sizes:
        raise BadInputError(f"{model} has no config.json.", "Choose a language model in the transformers format.")
    if sizes.keys().isdisjoint((TOKENIZER_FILE, *OLDER_TOKENIZER_FILES)):
        raise BadInputError(f"{model} has no {TOKENIZER_FILE}.", "Choose a copy of the model that has its tokenizer.")
    return sizes


def _download(model: str, revision: str | None, filename: str, progress: Progress) -> Path:
    from huggingface_hub import hf_hub_download

    class Bar:
        """The part of tqdm that the download uses."""

        def __init__(self, total: int | None = None, initial: int = 0, **_: object) -> None:
            self.total, self.n, self._received = total, initial, 0

        def update(self, count: int = 1) -> None:
            self.n += count
            done = max(self.n, min(self._received, self.total or 0))
            progress(f"Downloading {filename}", done, self.total)

        def update_transfer(self, count: int) -> None:
            """Xet counts the bytes received apart from those written. Without this, it would start a second bar."""
            self._received += count
            self.update(0)

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *_: object) -> None:
            pass

        def __getattr__(self, name: str) -> Callable[..., None]:
            return lambda *args, **kwargs: None

    bar: Any = Bar
    return Path(hf_hub_download(model, filename, revision=revision, tqdm_class=bar))


def fetch_config(model: str, revision: str | None = None) -> Path:
    """A folder that has at least the model's config.json."""
    if folder := _folder_with_config(model, revision):
        return folder
    with _talking_to_hub(model, revision):
        _list_files(model, revision)
        return _download(model, revision, "config.json", ignore_progress).parent


def fetch(model: str, revision: str | None = None, progress: Progress = ignore_progress) -> Path:
    """The model's folder, after downloading only the files that we read."""
    if folder := find_on_disk(model, revision):
        return folder
    with _talking_to_hub(model, revision):
        sizes = _list_files(model, revision)
        folder = _download(model, revision, "config.json", progress).parent
        commit = folder.name  # the other files come from this commit, even if the branch moves
        wanted = [*_SMALL_FILES, *(() if TOKENIZER_FILE in sizes else OLDER_TOKENIZER_FILES)]
        if checkpoint.WHOLE_FILE not in sizes:
            wanted.append(checkpoint.INDEX_FILE)
        for filename in wanted:
            if filename in sizes:
                _download(model, commit, filename, progress)
        # The weights come last, so that having them means having everything.
        missing = [file.name for file in checkpoint.weight_files(folder) if not file.exists()]
        needed, free = sum(sizes.get(name) or 0 for name in missing), shutil.disk_usage(folder).free
        if needed > free:
            raise MachineError(
                f"{model} needs {format_bytes(needed)} of disk, and {format_bytes(free)} is free.",
                "Free some space, or set HF_HOME to a folder on a larger disk.",
            )
        for filename in missing:
            _download(model, commit, filename, progress)
    return folder


def _repository_folder(model: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"


def cached_configs() -> dict[str, Path]:
    """Each model in the Hugging Face cache, whoever put it there, with a folder that holds its config.json."""
    from huggingface_hub import constants

    configs = sorted(Path(constants.HF_HUB_CACHE).glob("models--*--*/snapshots/*/config.json"))
    return {path.parents[2].name.removeprefix("models--").replace("--", "/"): path.parent for path in configs}


def downloaded_bytes(model: str) -> int:
    """What a Hub model takes in the Hugging Face cache, over all of its revisions."""
    if is_local(model):
        return 0
    files = {path.resolve() for path in _repository_folder(model).rglob("*") if path.is_file()}
    return sum(file.stat().st_size for file in files)


def delete_download(model: str) -> None:
    from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir()
    ours = frozenset(repo for repo in cache.repos if repo.repo_type == "model" and repo.repo_id == model)
    commits = [revision.commit_hash for repo in ours for revision in repo.revisions]
    # A duplicate of a repository has the same commits, and would be deleted with it.
    replace(cache, repos=ours).delete_revisions(*commits).execute()
    if _repository_folder(model).exists():  # a download that was cut short belongs to no revision
        shutil.rmtree(_repository_folder(model))
