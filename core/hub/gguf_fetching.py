"""Finds the GGUF model that a name means on the Hub, reads its header there, and downloads its files alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from llama_wizard.checkpoint import containers
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.gguf import names
from llama_wizard.gguf.header import Header, join_parts, parse_header
from llama_wizard.gguf.names import Variant
from llama_wizard.gguf.view import find_remote_view, remote_view, view_of
from llama_wizard.hub.cache import find_snapshot, holds_only_gguf, mark_only_gguf
from llama_wizard.hub.failures import talking_to_hub
from llama_wizard.hub.gguf_cache import downloads_of
from llama_wizard.hub.listing import QUICK_TIMEOUT_SECONDS, Listing, read_listing_once
from llama_wizard.hub.progress import Progress
from llama_wizard.hub.ranges import RemoteFile
from llama_wizard.hub.transfer import download, remove_partials, require_disk
from llama_wizard.model_names import catalogue_entry, is_local, split_tag

_PARTS_AT_ONCE = 8


def _variants(listing: Listing) -> list[Variant]:
    return names.variants_in({name: file.size for name, file in listing.items()})


def variant_meant(model: str, revision: str | None, listing: Listing) -> Variant | None:
    """None if the name means weights of another kind."""
    (repository, tag), variants = split_tag(model), _variants(listing)
    if not tag:
        if names.has_other_weights(listing) or not variants:
            return None
        downloaded = {each.variant.path for each in downloads_of(repository, revision)}
        return names.usual([each for each in variants if each.path in downloaded] or variants)
    if not variants:
        copy = entry.gguf if (entry := catalogue_entry(repository)) else None
        fix = f"Leave the tag out, or give {copy or 'a repository of GGUF files'}."
        raise BadInputError(f"{repository} has no GGUF model, so :{tag} names nothing.", fix)
    meant = names.matching(variants, tag)
    if len(meant) == 1:
        return meant[0]
    labels = ", ".join(each.label for each in meant or names.best_first(variants))
    problem = f"{repository} has several files for {tag}." if meant else f"{repository} has no {tag}."
    raise BadInputError(problem, f"Give one of these after the colon: {labels}.")


def view_on_hub(model: str, revision: str | None, listing: Listing, variant: Variant) -> Path:
    """A view from the headers alone, which are read once for each content. Call it while `talking_to_hub`."""
    repository = split_tag(model)[0]

    def header_of(name: str) -> Header:
        return parse_header(RemoteFile(repository, revision, name), Path("hf.co", repository, name), listing[name].size)

    identity = repr((repository, revision, [(name, listing[name]) for name in variant.parts]))
    if all(listing[name].hash for name in variant.parts) and (view := find_remote_view(identity)):
        return view
    with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
        return remote_view(join_parts(list(pool.map(header_of, variant.parts))), identity)


def download_variant(model: str, revision: str | None, listing: Listing, variant: Variant, progress: Progress) -> Path:
    """Returns its view. Call it while `talking_to_hub`."""
    repository, (first, *others) = split_tag(model)[0], variant.parts
    remove_partials(repository, listing)
    require_disk(repository, [listing[name] for name in variant.parts])
    snapshot = find_snapshot(repository, revision)
    if not (snapshot and (snapshot / first).exists()):
        snapshot = download(repository, revision, first, listing[first], progress).parents[first.count("/")]
    if not names.has_other_weights(listing):
        mark_only_gguf(snapshot)
    for name in others:
        if not (snapshot / name).exists():
            download(repository, snapshot.name, name, listing[name], progress)
    return view_of(snapshot / first)


def _in_repository(repository: str, revision: str | None) -> list[Variant]:
    snapshot = find_snapshot(repository, revision)
    at_hand = containers.list_folder(snapshot) if snapshot else []
    if names.has_other_weights(at_hand):
        return []
    downloaded = [each.variant for each in downloads_of(repository, revision)]
    if downloaded and snapshot and holds_only_gguf(snapshot):
        return downloaded
    if containers.CONFIG_FILE in at_hand and not downloaded:  # as a plan of an ordinary model leaves it
        return []
    # Whatever goes wrong here goes wrong again when the model is fetched, and is reported then.
    with suppress(UserError), talking_to_hub(repository, revision):
        listing = read_listing_once(repository, revision, QUICK_TIMEOUT_SECONDS)
        if names.has_other_weights(listing):
            return []
        if downloaded and snapshot:
            mark_only_gguf(snapshot)
        return downloaded or _variants(listing)
    return downloaded


def gguf_choices(model: str, revision: str | None) -> dict[str, Variant]:
    """The GGUF models that a name leaves open, each under a name of its own. Those on disk, if there are any."""
    if is_local(model):
        variants = names.variants_in_folder(Path(model))
        names.require_one_model(Path(model), variants)
        return {str(Path(model, variant.parts[0])): variant for variant in variants}
    if split_tag(model)[1] or catalogue_entry(model):
        return {}
    return {f"{model}:{variant.label}": variant for variant in _in_repository(model, revision)}
