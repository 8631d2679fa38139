"""The models on offer, each planned for this machine, and the one to recommend. Nothing here uses the network."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llama_wizard import checkpoint, hub
from llama_wizard.errors import UserError
from llama_wizard.model_names import CatalogueEntry, catalogue, catalogue_entry
from llama_wizard.providers.coercion import coerce
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.planner.facts import as_it_will_run, from_catalogue, from_folder
from llama_wizard.providers.reference.planner.plan import Plan, Planner
from llama_wizard.wizard.setup.proposals import TIGHT, holds
from llama_wizard.wizard.setup.purposes import CHAT, Purpose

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


def plan_with(planner: Planner, offer: Offer, **settings: object) -> Plan:
    return planner.plan(coerce(ReferenceConfig, {"model": offer.model, **settings}), offer.plan.facts)


def recommended(planner: Planner, offered: list[Offer], purpose: Purpose = CHAT) -> str:
    """The largest of the catalogue's defaults that leaves memory to spare, and writes as fast as one reads."""

    def runs_comfortably(offer: Offer) -> bool:
        length = min(purpose.least_context, offer.plan.facts.spec.short_context)
        planned = partial(plan_with, planner, offer, max_seq_len=length, max_batch_size=purpose.least_batch)
        plan, share = planned(quantization=purpose.quantization), _COMFORTABLE_SHARE
        if purpose.needs_tools:  # an agent is worth a tighter fit, and int4, if that allows a larger model
            plan, share = plan if holds(plan, TIGHT) else planned(quantization="int4"), TIGHT
        speed = plan.tokens_per_second
        is_fast = speed >= _READING_SPEED if speed else offer.parameters <= _LARGEST_OF_UNKNOWN_SPEED
        return is_fast and holds(plan, share) and plan.fits

    def is_candidate(entry: CatalogueEntry) -> bool:
        return entry.for_agents if purpose.needs_tools else entry.may_be_default

    candidates = [offer for offer in offered if offer.entry and is_candidate(offer.entry)]
    candidates.sort(key=lambda offer: offer.parameters)
    return next(filter(runs_comfortably, reversed(candidates)), candidates[0]).model
