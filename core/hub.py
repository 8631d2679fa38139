"""Finds a model's files on disk, and downloads the missing ones into the Hugging Face cache."""

import errno
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from llama_wizard import checkpoint
from llama_wizard.checkpoint import containers
from llama_wizard.checkpoint.containers import ADAPTER_CONFIG_FILE, ADAPTER_FILES, CONFIG_FILE, ORIGINAL
from llama_wizard.checkpoint.meta import PARAMS_FILE
from llama_wizard.checkpoint.quantization import SIDE_FILES
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.files import is_folder
from llama_wizard.model_names import catalogue_entry, did_you_mean, is_local
from llama_wizard.units import format_bytes

# Called with a task's name, the amount done and the total, if that is known.
Progress = Callable[[str, int, int | None], None]

TOKENIZER_FILE = "tokenizer.json"
TEXT_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    TOKENIZER_FILE,
)
# We read no images, but other programs refuse a model that sees without these, and so one that we quantized.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Fetched only in place of tokenizer.json.
OLDER_TOKENIZER_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model")
_TOKENIZER_FILES = (TOKENIZER_FILE, *OLDER_TOKENIZER_FILES, f"{ORIGINAL}/tokenizer.model")
_CONFIG_FILES = (CONFIG_FILE, PARAMS_FILE, f"{ORIGINAL}/{PARAMS_FILE}")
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
def talking_to_hub(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the HTTP and Xet clients beneath raise types of their own
        raise _hub_failure(error, model, revision) from error


def _snapshot(file: str | Path, filename: str) -> Path:
    return Path(file).parents[filename.count("/")]


def _folder_with(filenames: tuple[str, ...], model: str, revision: str | None) -> Path | None:
    """The model's folder, if one of these files is on disk."""
    if is_local(model):
        if not is_folder(model):
            raise BadInputError(f"There is no folder {model}.", f"Give the folder that holds {filenames[0]}.")
        found = containers.list_folder(Path(model))
        if set(found).isdisjoint(filenames):
            if CONFIG_FILE in filenames and any(
                name.lower().endswith((".gguf", ADAPTER_CONFIG_FILE)) for name in found
            ):
                raise containers.no_weights_error(model, found)
            raise BadInputError(f"{model} has no {filenames[0]}.", "Give the folder that holds it, beside the weights.")
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    with talking_to_hub(model, revision):
        for filename in filenames:
            if isinstance(file := try_to_load_from_cache(model, filename, revision=revision), str):
                return _snapshot(file, filename)
    return None


def find_on_disk(model: str, revision: str | None = None) -> Path | None:
    """The model's folder if nothing needs downloading. Never uses the network."""
    folder = _folder_with(_CONFIG_FILES, model, revision)
    if folder is None or is_local(model):
        return folder
    has_tokenizer = any((folder / name).exists() for name in _TOKENIZER_FILES)
    return folder if has_tokenizer and all(file.exists() for file in checkpoint.weight_files(folder)) else None


def _listing(model: str, revision: str | None) -> dict[str, int | None]:
    from huggingface_hub import model_info

    # Unlike a download this is not retried, so being offline is noticed at once.
    info = model_info(model, revision=revision, files_metadata=True, timeout=_LISTING_TIMEOUT_SECONDS)
    return {file.rfilename: file.size for file in info.siblings or ()}


def list_files(model: str, revision: str | None) -> dict[str, int | None]:
    """The size of each file of a repository that we can use. Call it while `talking_to_hub`."""
    sizes = _listing(model, revision)
    if not checkpoint.weight_names(sizes):
        raise containers.no_weights_error(model, sizes)
    if (config := _config_names(sizes)[-1]) not in sizes:
        raise BadInputError(f"{model} has no {config}.", "Choose a language model in the transformers format.")
    if sizes.keys().isdisjoint(_TOKENIZER_FILES):
        raise BadInputError(f"{model} has no {TOKENIZER_FILE}.", "Choose a copy of the model that has its tokenizer.")
    return sizes


def _config_names(filenames: Collection[str]) -> list[str]:
    """The main one last, so that having it means having them all."""
    folder, slash, weights = checkpoint.weight_names(filenames)[0].rpartition("/")
    if weights.endswith(".pth"):
        return [folder + slash + PARAMS_FILE]
    return [*(name for name in SIDE_FILES if name in filenames), CONFIG_FILE]


def small_files(filenames: Collection[str]) -> list[str]:
    """Of a listing, all that `fetch` takes beside the configs and the weights."""
    older = [*OLDER_TOKENIZER_FILES, *(() if "tokenizer.model" in filenames else _TOKENIZER_FILES[-1:])]
    indexes = [name for name in checkpoint.weight_names(filenames) if name.endswith(".json")]
    wanted = [*TEXT_FILES, *PROCESSOR_FILES, *(() if TOKENIZER_FILE in filenames else older), *indexes]
    return [name for name in wanted if name in filenames]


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


def _download_configs(model: str, revision: str | None, filenames: Collection[str], progress: Progress) -> Path:
    names = _config_names(filenames)
    return [_snapshot(_download(model, revision, name, progress), name) for name in names][-1]


def fetch_config(model: str, revision: str | None = None) -> Path:
    """A folder that has at least the model's config."""
    if folder := _folder_with(_CONFIG_FILES, model, revision):
        return folder
    with talking_to_hub(model, revision):
        return _download_configs(model, revision, list_files(model, revision), ignore_progress)


def fetch(model: str, revision: str | None = None, progress: Progress = ignore_progress) -> Path:
    """The model's folder, after downloading only the files that we read."""
    if folder := find_on_disk(model, revision):
        return folder
    with talking_to_hub(model, revision):
        sizes = list_files(model, revision)
        folder = _download_configs(model, revision, sizes, progress)
        commit = folder.name  # the other files come from this commit, even if the branch moves
        for filename in small_files(sizes):
            _download(model, commit, filename, progress)
        # The weights come last, so that having them means having everything.
        files = checkpoint.weight_files(folder, checkpoint.weight_names(sizes))
        missing = [file.relative_to(folder).as_posix() for file in files if not file.exists()]
        needed, free = sum(sizes.get(name) or 0 for name in missing), shutil.disk_usage(folder).free
        if needed > free:
            raise MachineError(
                f"{model} needs {format_bytes(needed)} of disk, and {format_bytes(free)} is free.",
                "Free some space, or set HF_HOME to a folder on a larger disk.",
            )
        # Meta's shards have no index, so only the last one's name tells how many there are.
        for filename in reversed(missing) if files[0].suffix == ".pth" else missing:
            _download(model, commit, filename, progress)
    return folder


def fetch_code(model: str, folder: Path, progress: Progress = ignore_progress) -> None:
    """Adds the repository's Python files to its folder."""
    if not is_local(model) and not any(folder.glob("modeling*.py")):
        with talking_to_hub(model, folder.name):
            filenames = [name for name in _listing(model, folder.name) if name.endswith(".py") and "/" not in name]
            for filename in sorted(filenames, key=lambda name: name.startswith("modeling")):
                _download(model, folder.name, filename, progress)


def find_adapter(adapter: str) -> Path | None:
    """The adapter's folder if nothing needs downloading. Never uses the network."""
    folder = _folder_with((ADAPTER_CONFIG_FILE,), adapter, None)
    return folder if folder and (is_local(adapter) or any((folder / name).exists() for name in ADAPTER_FILES)) else None


def fetch_adapter(adapter: str, progress: Progress = ignore_progress) -> Path:
    if folder := find_adapter(adapter):
        return folder
    with talking_to_hub(adapter, None):
        filenames = _listing(adapter, None)
        weights = next((name for name in ADAPTER_FILES if name in filenames), None)
        if weights is None or ADAPTER_CONFIG_FILE not in filenames:
            missing = ADAPTER_CONFIG_FILE if weights else ADAPTER_FILES[0]
            raise BadInputError(f"{adapter} has no {missing}.", "Give a LoRA adapter that PEFT saved.")
        folder = _download(adapter, None, ADAPTER_CONFIG_FILE, progress).parent
        return _download(adapter, folder.name, weights, progress).parent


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
