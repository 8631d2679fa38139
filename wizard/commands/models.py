"""Commands for the models on disk."""

import shutil
from contextlib import suppress
from typing import Annotated

import typer

from llama_wizard.errors import BadInputError, UserError, describe_os_error
from llama_wizard.wizard import completion
from llama_wizard.wizard.flags import AsJson, Commands, Flags, Target, with_field_flags


def _known_models() -> list[str]:
    from llama_wizard import encoder_files, hub, weight_cache
    from llama_wizard.architecture import read_spec
    from llama_wizard.distributions import store
    from llama_wizard.model_names import catalogue
    from llama_wizard.providers.registry import PROVIDERS
    from llama_wizard.wizard import output

    models = [entry.id for entry in catalogue()] + [file.model for file in weight_cache.cached_files()]
    for model, folder in hub.cached_configs().items():
        with suppress(UserError):  # other programs keep models there that we can't run
            if not encoder_files.task_in(folder):
                read_spec(folder, model)
            models.append(model)
    models += hub.ggufs_on_disk()
    for name in store.names():
        try:
            if "model" in PROVIDERS[(config := store.load(name).provider).type].model_fields:
                models.append(config.model)
        except UserError as error:
            output.warn(f"{name} can't be read. {error}")
    return list(dict.fromkeys(models))


def list_models(context: typer.Context, as_json: AsJson = False) -> None:
    """List the catalogue, and what is on disk."""
    if context.invoked_subcommand:
        return
    from llama_wizard import hub, other_apps, weight_cache
    from llama_wizard.model_names import catalogue_entry, is_local, shown_name
    from llama_wizard.providers.reference.kernels.machine import this_machine
    from llama_wizard.providers.reference.planner.plan import Planner
    from llama_wizard.units import format_bytes, format_parameters
    from llama_wizard.wizard import output
    from llama_wizard.wizard.setup import shelf

    files = weight_cache.cached_files()
    reports, rows, published = [], [], []
    in_apps = {str(model.path): model for model in other_apps.listed()}
    sizes = {model: hub.downloaded_bytes(model) for model in _known_models()}
    offers = {offer.model: offer for offer in shelf.offers(Planner(this_machine()), tuple(filter(is_local, sizes)))}
    on_disk = {*in_apps, *(file.model for file in files), *(model for model, size in sizes.items() if size)}
    for model in sorted(sizes, key=lambda model: model not in on_disk):
        entry, cached = catalogue_entry(model), [file for file in files if file.model == model]
        aliases, gated = (entry.aliases, entry.gated) if entry else ((), False)
        good_for, copies = (entry.good_for, entry.copies) if entry else ("", ())
        offer, app = offers.get(model), in_apps.get(model)
        reports.append(
            {
                "model": shown_name(model),
                "aliases": aliases,
                "gated": gated,
                "good_for": good_for,
                "quantized_copies": copies,
                "gguf_copy": (entry and entry.gguf) or None,
                "parameters": offer and offer.parameters,
                "fits": offer and offer.plan.fits,
                "downloaded_bytes": sizes[model],
                "other_app": app and {"name": app.app, "bytes": app.size, "path": str(app.path)},
                "cached": [{"scheme": file.scheme, "bytes": file.size, "path": str(file.path)} for file in cached],
            }
        )
        downloaded = format_bytes(sizes[model]) if sizes[model] else "gated" if gated else ""
        downloaded = f"{format_bytes(app.size)} in {app.app}" if app else downloaded
        quantized = ", ".join(f"{file.scheme or 'outdated or incomplete'} {format_bytes(file.size)}" for file in cached)
        planned = (format_parameters(offer.parameters), "yes" if offer.plan.fits else "no") if offer else ("", "")
        rows.append((shown_name(model), aliases[0] if aliases else "", *planned, downloaded, quantized, good_for))
        if copies:
            published.append((model, ", ".join(copies)))
    if as_json:
        output.print_json(reports)
    else:
        output.print_table(rows, ("MODEL", "ALIAS", "SIZE", "FITS", "DOWNLOADED", "QUANTIZED", "GOOD FOR"))
        output.say("", to=output.results)
        output.print_table(published, ("MODEL", "ITS PUBLISHER'S QUANTIZED COPIES"))


def remove_model(
    model: Annotated[str, typer.Argument(help="A Hub id, a path or an alias.", autocompletion=completion.models)],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete the download too, unasked.")] = False,
    keep_download: Annotated[bool, typer.Option("--keep-download", help="Free only the quantized copies.")] = False,
) -> None:
    """Free a model's quantized copies and, once confirmed, its download. Your own files are never touched."""
    from llama_wizard import hub, weight_cache
    from llama_wizard.model_names import resolve_model, shown_name, split_tag
    from llama_wizard.units import format_bytes
    from llama_wizard.wizard import output
    from llama_wizard.wizard.prompting.prompters import make_prompter

    model = resolve_model(model)
    # A repository's name stands for each of its GGUF models too.
    files = [file for file in weight_cache.cached_files() if model in (file.model, split_tag(file.model)[0])]
    cached = sum(file.size for file in files)
    downloaded = hub.downloaded_bytes(model)
    if not cached and not downloaded:
        if (name := shown_name(model)) != model:
            raise BadInputError(f"llama-wizard stores nothing of {name}.", "Remove it with the app that downloaded it.")
        raise BadInputError(f"Nothing of {model} is stored.", "`llama models` shows what is.")
    try:
        if cached:
            for each in {file.model for file in files}:
                shutil.rmtree(weight_cache.model_folder(each))
            output.say(f"Freed {format_bytes(cached)} of quantized weights.")
        if not downloaded or keep_download:
            return
        question = f"Also delete its download ({format_bytes(downloaded)}), which other programs may share?"
        if yes or make_prompter().confirm(question, default=False):
            hub.delete_download(model)
            output.say(f"Freed {format_bytes(downloaded - hub.downloaded_bytes(model))} of downloads.")
        else:
            output.say("Kept the download.")
    except OSError as error:
        raise UserError(f"Can't remove {model}: {describe_os_error(error)}.", "Check the permissions.") from error


@with_field_flags
def pull(flags: Flags, target: Target) -> None:
    """Download a model without loading it, or repair its download."""
    from llama_wizard.distributions.file import model_files
    from llama_wizard.distributions.targets import resolve_target
    from llama_wizard.model_names import shown_name
    from llama_wizard.wizard import output
    from llama_wizard.wizard.actions.choosing import with_files_chosen

    distribution = with_files_chosen(resolve_target(target, flags))
    config = distribution.provider
    if config.type == "remote":
        raise BadInputError(f"{config.model} runs on another server, so there is nothing to download here.")
    with output.TerminalReporter() as reporter:
        model_files.repair(distribution, reporter)
        config.download(reporter)
    output.say(f"{shown_name(config.model)} is on disk.")


COMMANDS: Commands = {"pull": pull}
