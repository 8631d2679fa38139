"""Decides which of a repository's files we need, and whether they are on disk."""

import functools
import logging
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from llama_wizard import checkpoint, encoder_files, text_files
from llama_wizard.checkpoint import containers
from llama_wizard.checkpoint.containers import ADAPTER_CONFIG_FILE, ADAPTER_FILES, CONFIG_FILE, ORIGINAL
from llama_wizard.checkpoint.gguf_tensors import is_gguf_view
from llama_wizard.checkpoint.meta import PARAMS_FILE
from llama_wizard.checkpoint.quantization import SIDE_FILES
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.files import is_file, is_folder
from llama_wizard.gguf import names as gguf_names
from llama_wizard.gguf.view import view_of
from llama_wizard.hub.cache import find_snapshot, holds_only_gguf, looks_complete, mark_complete
from llama_wizard.hub.failures import talking_to_hub
from llama_wizard.hub.gguf_cache import find_gguf
from llama_wizard.hub.gguf_fetching import download_variant, variant_meant, view_on_hub
from llama_wizard.hub.listing import QUICK_TIMEOUT_SECONDS, HubFile, Listing, read_listing, read_listing_once
from llama_wizard.hub.progress import Progress, ignore_progress
from llama_wizard.hub.transfer import download, remove_partials, require_disk
from llama_wizard.model_names import catalogue_entry, is_local, split_tag

_CONFIG_FILES = (CONFIG_FILE, PARAMS_FILE, f"{ORIGINAL}/{PARAMS_FILE}")


def _local_folder(model: str, filenames: tuple[str, ...]) -> Path:
    if not is_folder(model) and (gguf_names.has_suffix(model) or "manifests" in Path(model).parts):
        raise BadInputError(f"There is no file {model}.", "Check the path. `llama models` lists what is on disk.")
    if not is_folder(model):
        raise BadInputError(f"There is no folder {model}.", f"Give the folder that holds {filenames[0]}.")
    found = containers.list_folder(Path(model))
    if not set(found).isdisjoint(filenames):
        return Path(model)
    if CONFIG_FILE in filenames and (ADAPTER_CONFIG_FILE in found or any(map(gguf_names.has_suffix, found))):
        raise containers.no_weights_error(model, found)
    raise BadInputError(f"{model} has no {filenames[0]}.", "Give the folder that holds it, beside the weights.")


def _folder_with(filenames: tuple[str, ...], model: str, revision: str | None) -> Path | None:
    """The model's folder, if one of these files is on disk."""
    if is_local(model):
        return _local_folder(model, filenames)
    snapshot = find_snapshot(model, revision)
    return snapshot if snapshot and any((snapshot / name).is_file() for name in filenames) else None


def _folder_with_config(model: str, revision: str | None) -> Path | None:
    """For a GGUF model, that is its view."""
    if file := find_gguf(model, revision):
        return view_of(file)
    if split_tag(model)[1]:
        return None
    folder = _folder_with(_CONFIG_FILES, model, revision)
    # A config.json that lies beside GGUF files does not describe them.
    return None if folder and not is_local(model) and holds_only_gguf(folder) else folder


def find_on_disk(model: str, revision: str | None = None) -> Path | None:
    """The model's folder if it has a config, a tokenizer and all the weights. Never uses the network."""
    folder = _folder_with_config(model, revision)
    if folder is None or is_local(model) or is_gguf_view(folder):
        return folder
    has_tokenizer = text_files.has_vocabulary(
        [name for name in containers.list_folder(folder) if (folder / name).exists()]
    )
    if not has_tokenizer or encoder_files.lacks_module_weights(folder):
        return None
    return folder if all(file.exists() for file in checkpoint.weight_files(folder)) else None


def _holding_a_model(model: str, listing: Listing) -> Listing:
    if not checkpoint.weight_names(listing):
        raise containers.no_weights_error(model, listing)
    if (config := _config_names(listing)[-1]) not in listing:
        raise BadInputError(f"{model} has no {config}.", "Choose a language model in the transformers format.")
    if not text_files.has_vocabulary(listing):
        raise BadInputError(
            f"{model} has no {text_files.TOKENIZER_FILE}.", "Choose a copy of the model that has its tokenizer."
        )
    return listing


def list_files(model: str, revision: str | None) -> dict[str, int | None]:
    """The size of each file in a repository. Refuses one that holds no model. Call it while `talking_to_hub`."""
    return {name: file.size for name, file in _holding_a_model(model, read_listing(model, revision)).items()}


def _config_names(filenames: Collection[str]) -> list[str]:
    """The main config comes last, so that having it means having them all."""
    folder, slash, weights = checkpoint.weight_names(filenames)[0].rpartition("/")
    if weights.endswith(".pth"):
        return [folder + slash + PARAMS_FILE]
    return [*(name for name in SIDE_FILES if name in filenames), *encoder_files.settings_names(filenames), CONFIG_FILE]


def _small_files(filenames: Collection[str]) -> list[str]:
    """The files in a listing that `fetch` takes beside the configs and the weights."""
    indexes = [name for name in checkpoint.weight_names(filenames) if name.endswith(".json")]
    modules = [*encoder_files.settings_names(filenames), *encoder_files.module_weight_names(filenames)]
    return [*text_files.to_download(filenames), *indexes, *modules]


def _add(model: str, snapshot: Path, names: Iterable[str], listing: Listing, progress: Progress) -> None:
    """Downloads those that the snapshot lacks. They come from its commit, even if the branch has moved."""
    for name in names:
        if not (snapshot / name).exists():
            download(model, snapshot.name, name, listing.get(name, HubFile()), progress)


def add_small_files(model: str, snapshot: Path, listing: Listing, progress: Progress) -> None:
    """Everything that we read of a model or an adapter, except its main config and its weights."""
    side_files = [name for name in SIDE_FILES if name in listing]
    _add(model, snapshot, [*side_files, *_small_files(listing)], listing, progress)
    mark_complete(snapshot)


@functools.cache  # one start fetches a model several times, and must not wait for a timeout each time
def _try_to_complete(model: str, snapshot: Path) -> None:
    """For a snapshot that another program filled. If the Hub can't be asked, the model runs as it is."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return
    with suppress(UserError), talking_to_hub(model, snapshot.name):
        listing = read_listing_once(model, snapshot.name, QUICK_TIMEOUT_SECONDS)
        try:
            with talking_to_hub(model, snapshot.name):
                add_small_files(model, snapshot, listing, ignore_progress)
        except UserError as error:
            logging.getLogger("llama_wizard").warning("The cached copy of %s lacks text files. %s", model, error)


def _completed(model: str, folder: Path) -> Path:
    if not is_local(model) and not is_gguf_view(folder) and not looks_complete(folder):
        _try_to_complete(model, folder)
    return folder


def _download_configs(model: str, revision: str | None, listing: Listing, progress: Progress) -> Path:
    """Returns the snapshot that they are in."""
    *side_files, main = _config_names(listing)
    for name in side_files:
        download(model, revision, name, listing[name], progress)
    return download(model, revision, main, listing[main], progress).parents[main.count("/")]


def fetch_config(model: str, revision: str | None = None) -> Path:
    """A folder that has at least the model's config."""
    if folder := _folder_with_config(model, revision):
        return folder
    with talking_to_hub(model, revision):
        listing = read_listing(split_tag(model)[0], revision)
        if variant := variant_meant(model, revision, listing):
            return view_on_hub(model, revision, listing, variant)
        return _download_configs(model, revision, _holding_a_model(model, listing), ignore_progress)


def find_task(model: str, revision: str | None = None) -> encoder_files.Task | None:
    """Whether a model embeds or reranks, as far as the disk tells. Loading a damaged model says what is wrong."""
    with suppress(UserError):
        if not find_gguf(model, revision) and (folder := _folder_with_config(model, revision)):
            return encoder_files.task_in(folder)
    return None


def fetch_task(model: str, revision: str | None = None) -> encoder_files.Task | None:
    """As `find_task`, after downloading the settings that tell."""
    if catalogue_entry(model):  # it lists only models that generate text
        return None
    if is_gguf_view(folder := fetch_config(model, revision)):
        return None
    if not is_local(model) and encoder_files.may_lack_modules(folder):
        _try_to_complete(model, folder)
    return encoder_files.task_in(folder)


def fetch(model: str, revision: str | None = None, progress: Progress = ignore_progress) -> Path:
    """The model's folder, after downloading only the files that we read."""
    if folder := find_on_disk(model, revision):
        return _completed(model, folder)
    with talking_to_hub(model, revision):
        listing = read_listing(split_tag(model)[0], revision)
        if variant := variant_meant(model, revision, listing):
            return download_variant(model, revision, listing, variant, progress)
        folder = _download_configs(model, revision, _holding_a_model(model, listing), progress)
        add_small_files(model, folder, listing, progress)
        # The weights come last, so that having them means having everything.
        files = checkpoint.weight_files(folder, checkpoint.weight_names(listing))
        missing = [file.relative_to(folder).as_posix() for file in files if not file.exists()]
        remove_partials(model, listing)
        require_disk(model, [listing[name] for name in missing if name in listing])
        # Meta's shards have no index, so only the last one's name tells how many there are.
        _add(model, folder, reversed(missing) if files[0].suffix == ".pth" else missing, listing, progress)
    return folder


def fetch_file(model: str, folder: Path, filename: str) -> Path:
    """One more file of the commit that `folder` holds."""
    with talking_to_hub(model, folder.name):
        _add(model, folder, [filename], {}, ignore_progress)
    return folder / filename


def fetch_code(model: str, folder: Path, progress: Progress = ignore_progress) -> None:
    """Adds the repository's Python files to its folder."""
    if not is_local(model) and not any(folder.glob("modeling*.py")):
        with talking_to_hub(model, folder.name):
            listing = read_listing(model, folder.name)
            names = [name for name in listing if name.endswith(".py") and "/" not in name]
            _add(model, folder, sorted(names, key=lambda name: name.startswith("modeling")), listing, progress)


def find_adapter(adapter: str) -> Path | None:
    """The adapter's folder if it has the config and the weights. Never uses the network."""
    if is_file(adapter) if is_local(adapter) else split_tag(adapter)[1]:
        raise BadInputError(f"{adapter} is in the GGUF format.", "As an adapter, give the folder that PEFT saved.")
    folder = _folder_with((ADAPTER_CONFIG_FILE,), adapter, None)
    return folder if folder and (is_local(adapter) or any((folder / name).exists() for name in ADAPTER_FILES)) else None


def fetch_adapter(adapter: str, progress: Progress = ignore_progress) -> Path:
    """The adapter's folder, with any tokenizer and templates that were saved beside it."""
    if folder := find_adapter(adapter):
        return _completed(adapter, folder)
    with talking_to_hub(adapter, None):
        listing = read_listing(adapter, None)
        weights = next((name for name in ADAPTER_FILES if name in listing), None)
        if weights is None or ADAPTER_CONFIG_FILE not in listing:
            missing = ADAPTER_CONFIG_FILE if weights else ADAPTER_FILES[0]
            raise BadInputError(f"{adapter} has no {missing}.", "Give a LoRA adapter that PEFT saved.")
        folder = download(adapter, None, ADAPTER_CONFIG_FILE, listing[ADAPTER_CONFIG_FILE], progress).parent
        add_small_files(adapter, folder, listing, progress)
        remove_partials(adapter, listing)
        _add(adapter, folder, [weights], listing, progress)
    return folder
