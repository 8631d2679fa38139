"""The models on offer, each planned for this machine, and the one to recommend. Nothing here uses the network."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llama_wizard import checkpoint, hub
from llama_wizard.errors import UserError
from llama_wizard.model_names import CatalogueEntry, catalogue, catalogue_entry
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.planner.facts import as_it_will_run, from_catalogue, from_folder
from llama_wizard.providers.reference.planner.plan import Plan, Planner

_COMFORTABLE_SHARE = 0.8  # of the free memory
_READING_SPEED = 8  # tokens a second
_LARGEST_OF_UNKNOWN_SPEED = 10e9  # parameters


@dataclass(frozen=True)
class Offer:
    """A model in the wizard's list."""

    model: str
    entry: CatalogueEntry | None
    plan: Plan  # with the default settings

    @property
    def is_on_disk(self) -> bool:
        return self.plan.facts.is_on_disk

    @property
    def parameters(self) -> int:
        return self.plan.facts.parameters


def _is_whole(folder: Path) -> bool:
    try:
        return all(file.exists() for file in checkpoint.weight_files(folder))
    except UserError:
        return False


def offers(planner: Planner, folders: tuple[str, ...] = ()) -> list[Offer]:
    """Those on disk first, and then the catalogue in its order."""
    on_disk = hub.cached_configs()
    for model in (*hub.ggufs_on_disk(), *folders):
        with suppress(UserError):
            on_disk |= {model: folder} if (folder := hub.find_on_disk(model)) else {}
    on_disk = {model: folder for model, folder in on_disk.items() if _is_whole(folder)}
    found = []
    for model in dict.fromkeys([*(entry.id for entry in catalogue()), *on_disk]):
        with suppress(UserError, OSError):  # other programs keep models there that we can't run
            if entry := catalogue_entry(model):
                facts = replace(from_catalogue(entry.id), is_on_disk=model in on_disk)
            else:
                facts = as_it_will_run(from_folder(on_disk[model], model), model)
            found.append(Offer(model, entry, planner.plan(ReferenceConfig.model_construct(model=model), facts)))
    return sorted(found, key=lambda offer: not offer.is_on_disk)


def recommended(offered: list[Offer]) -> str:
    """The largest of the catalogue's defaults that leaves memory to spare, and writes as fast as one reads."""

    def runs_comfortably(offer: Offer) -> bool:
        speed = offer.plan.tokens_per_second
        is_fast = speed >= _READING_SPEED if speed else offer.parameters <= _LARGEST_OF_UNKNOWN_SPEED
        return is_fast and offer.plan.fits_within(_COMFORTABLE_SHARE)

    defaults = [offer for offer in offered if offer.entry and offer.entry.may_be_default]
    defaults.sort(key=lambda offer: offer.parameters)
    return next(filter(runs_comfortably, reversed(defaults)), defaults[0]).model
