"""Checks a downloaded model against the Hub's hashes. That reads every byte, so a start never does it."""

from collections.abc import Callable
from pathlib import Path

from llama_wizard.hub.cache import find_snapshot
from llama_wizard.hub.failures import ModelNotFoundError, ModelUnreachableError, talking_to_hub
from llama_wizard.hub.fetching import add_small_files
from llama_wizard.hub.listing import HubFile, Listing, read_listing
from llama_wizard.hub.progress import Progress
from llama_wizard.hub.transfer import download, remove_partials
from llama_wizard.model_names import is_local


def _damaged(snapshot: Path, listing: Listing, progress: Progress) -> list[str]:
    """Where the listing has no hash, the name of the file's blob serves."""
    names = []
    for file in sorted(snapshot.rglob("*")):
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
    if is_local(model) or not (snapshot := find_snapshot(model, revision)):
        return
    try:
        with talking_to_hub(model, snapshot.name):
            listing = read_listing(model, snapshot.name)
    except (ModelUnreachableError, ModelNotFoundError) as error:
        if damaged := _damaged(snapshot, {}, progress):
            raise ModelUnreachableError(
                f"{damaged[0]} of {model} is damaged, and the Hub can't be asked for it. {error.problem}", error.fix
            ) from error
        warn(f"The Hub can't be asked whether the copy of {model} on disk is complete.")
        return
    with talking_to_hub(model, snapshot.name):
        for name in _damaged(snapshot, listing, progress):
            warn(f"{name} of {model} is damaged: it does not match the Hub's hash. Downloading it again.")
            download(model, snapshot.name, name, listing.get(name, HubFile()), progress)
        add_small_files(model, snapshot, listing, progress)
        remove_partials(model, listing)
