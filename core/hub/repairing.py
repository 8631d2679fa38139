"""Checks a downloaded model against the Hub's hashes. That reads every byte, so a start never does it."""

from collections.abc import Callable
from pathlib import Path

from llama_wizard.gguf.names import has_other_weights
from llama_wizard.hub.cache import find_snapshot
from llama_wizard.hub.failures import ModelNotFoundError, ModelUnreachableError, talking_to_hub
from llama_wizard.hub.fetching import add_small_files
from llama_wizard.hub.gguf_cache import find_download
from llama_wizard.hub.listing import HubFile, Listing, read_listing
from llama_wizard.hub.progress import Progress
from llama_wizard.hub.transfer import download, remove_partials
from llama_wizard.model_names import is_local, split_tag


def _damaged(snapshot: Path, files: list[Path], listing: Listing, progress: Progress) -> list[str]:
    """Where the listing has no hash, the name of the file's blob serves."""
    names = []
    for file in files:
        name = file.relative_to(snapshot).as_posix()
        expected = listing.get(name, HubFile())
        if file.is_symlink():
            expected = expected.with_etag(file.readlink().name)
        if file.is_file() and not expected.matches(file, f"Checking {name}", progress):
            names.append(name)
    return names


def repair(model: str, revision: str | None, progress: Progress, warn: Callable[[str], None]) -> None:
    """Replaces the damaged files of a model or an adapter that is in the cache, and adds missing text files.

    It stays at the commit that is on disk. Missing weights are left to `fetch`, and users' own folders are left alone.
    """
    if gguf := find_download(model, revision):
        model, snapshot, files = split_tag(model)[0], gguf.snapshot, gguf.files
    elif not is_local(model) and not split_tag(model)[1] and (found := find_snapshot(model, revision)):
        snapshot, files = found, sorted(found.rglob("*"))
    else:
        return
    try:
        with talking_to_hub(model, snapshot.name):
            listing = read_listing(model, snapshot.name)
    except (ModelUnreachableError, ModelNotFoundError) as error:
        if damaged := _damaged(snapshot, files, {}, progress):
            raise ModelUnreachableError(
                f"{damaged[0]} of {model} is damaged, and the Hub can't be asked for it. {error.problem}", error.fix
            ) from error
        warn(f"The Hub can't be asked whether the copy of {model} on disk is complete.")
        return
    with talking_to_hub(model, snapshot.name):
        for name in _damaged(snapshot, files, listing, progress):
            warn(f"{name} of {model} is damaged: it does not match the Hub's hash. Downloading it again.")
            download(model, snapshot.name, name, listing.get(name, HubFile()), progress)
        if has_other_weights(listing) and not gguf:
            add_small_files(model, snapshot, listing, progress)
        remove_partials(model, listing)
