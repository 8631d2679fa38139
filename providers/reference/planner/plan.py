"""A config set against a machine."""

import bisect
import copy
import functools
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from llama_wizard import hub
from llama_wizard.errors import UserError
from llama_wizard.hardware import Gpu
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.machine import kernel_names
from llama_wizard.providers.reference.model.decision import Decision, Device, decide
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.shares import Share, require_divisible
from llama_wizard.providers.reference.planner import facts, needs
from llama_wizard.providers.reference.planner.facts import Facts
from llama_wizard.providers.reference.planner.machines import Machine
from llama_wizard.providers.reference.planner.needs import Need, Replicas
from llama_wizard.providers.reference.planner.settings import settings_for
from llama_wizard.providers.reference.planner.speed import estimate_speed

LARGEST_BATCH = 4096


@dataclass(frozen=True)
class Plan:
    """What a config will need on a machine."""

    config: ReferenceConfig
    machine: Machine
    facts: Facts
    storage: Decision
    limits: Limits
    needs: tuple[Need, ...]  # the devices that run the model come first, by rank
    download_bytes: int
    free_disk: int | None  # None on another machine
    replicas: Replicas | None = None
    missing_gpus: int = 0  # for its replicas

    @property
    def gpu(self) -> Gpu | None:
        return self.storage.device.gpu

    @property
    def kernels(self) -> tuple[str, str]:
        """For decoding and for prefill."""
        return kernel_names(self.storage)

    @property
    def fullest(self) -> Need:
        return max(self.needs, key=lambda need: need.share)

    @property
    def caches_weights(self) -> bool:
        return self.storage.caches_weights

    @property
    def fits_on_disk(self) -> bool:
        return self.free_disk is None or self.download_bytes <= self.free_disk

    @property
    def fits(self) -> bool:
        return self.fits_within(1)

    def fits_within(self, share: float) -> bool:
        return self.fullest.share <= share and self.fits_on_disk and not self.missing_gpus

    @property
    def tokens_per_second(self) -> float | None:
        if self.config.tensor_parallel_size > 1:  # it depends on the links between the ranks
            return None
        return estimate_speed(self.facts, self.storage, self.config.threads or self.machine.threads)


def free_disk(path: Path) -> int:
    """Where the path is, or will be."""
    return shutil.disk_usage(next(folder for folder in (path, *path.absolute().parents) if folder.exists())).free


class Planner:
    """Looks each model up once, so that any number of settings can be tried in no time."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._facts: dict[tuple[str, str | None], Facts | UserError] = {}
        self._free_disk = None if machine.name else free_disk(hub.cache_folder())
        self._replicas: Replicas | None = None

    def counting(self, replicas: Replicas | None) -> "Planner":
        """One that plans that many of each config, and shares this one's look-ups."""
        planner = copy.copy(self)
        planner._replicas = replicas
        return planner

    @functools.cached_property
    def _torch_platform(self) -> str:
        """Where the installed torch is not the one that will run, it will be one that suits the cards."""
        suited = next((gpu.platform for gpu in self.machine.gpus if gpu.platform != "mps"), "cpu")
        return self.machine.torch_platform or suited

    def facts_of(self, model: str, revision: str | None = None) -> Facts:
        if (key := (model, revision)) not in self._facts:
            try:
                self._facts[key] = facts.look_up(model, revision, here=not self.machine.name)
            except UserError as error:
                self._facts[key] = error
        if isinstance(found := self._facts[key], UserError):
            raise found
        return found

    def forget(self) -> None:
        self._facts.clear()

    def _needs(self, model: Facts, decision: Decision, limits: Limits, ranks: list[Device]) -> dict[str, Need]:
        """By device."""
        cards = [device for device in ranks if device.name.startswith("cuda")]
        devices = {card.name: Need(card.name, card.gpu.free_bytes) for card in cards if card.gpu}
        devices["cpu"] = needs.host_need(model, decision, self.machine.free_memory, self._torch_platform, len(ranks))
        for rank, device in enumerate(ranks):
            name = device.name if cards else "cpu"  # an Apple GPU shares the host's memory
            devices[name] = needs.with_share(
                devices[name], model, Share(model.spec, rank, len(ranks)), decision, limits
            )
        return devices

    def _replicated(self, plan: Plan, replicas: Replicas) -> Plan:
        """Ray chooses each replica's cards, so every one is held to the fullest of those in use."""
        cards = [gpu for gpu in self.machine.usable_gpus() if gpu.platform != "mps"]
        wanted, together = 0, []
        for need in plan.needs:
            if need.device == "cpu":
                need = need.times(replicas.count, plan.caches_weights)
                cluster = needs.RAY_CLUSTER_BYTES * replicas.has_own_cluster
                together.append(replace(need, overhead_bytes=need.overhead_bytes + cluster))
            else:
                wanted = ceil_div(replicas.count, replicas.per_card) * plan.config.tensor_parallel_size
                need = need.times(min(replicas.count, replicas.per_card), shares_weights=False)
                together.append(replace(need, free_bytes=min(card.free_bytes for card in cards[:wanted])))
        return replace(plan, needs=tuple(together), replicas=replicas, missing_gpus=max(wanted - len(cards), 0))

    def plan(self, config: ReferenceConfig, known: Facts | None = None) -> Plan:
        """`known` stands in for looking the model up."""
        models = [known or self.facts_of(config.model, config.revision)]
        require_divisible(config.model, models[0].spec, config.tensor_parallel_size)
        ranks = self.machine.rank_devices(config.device, config.tensor_parallel_size)
        settings = settings_for(config, models[0].spec, ranks[0])
        limits, stored = settings.limits, replace(models[0].inventory.stored_as, is_adapted=bool(config.adapter))
        decision = decide(config.model, models[0].spec, stored, settings, ranks[0])
        devices = self._needs(models[0], decision, limits, ranks)
        if config.draft_model:  # whole, beside rank 0
            models.append(draft := self.facts_of(config.draft_model))
            for_draft = decide(config.draft_model, draft.spec, draft.inventory.stored_as, settings, ranks[0])
            for name, need in self._needs(draft, for_draft, limits, ranks[:1]).items():
                devices[name] = devices[name].plus(need)
        plan = Plan(
            config,
            self.machine,
            models[0],
            decision,
            limits,
            tuple(devices.values()),
            sum(model.download_bytes for model in models if self.machine.name or not model.is_on_disk),
            self._free_disk,
        )
        return self._replicated(plan, self._replicas) if self._replicas else plan

    def largest(self, config: ReferenceConfig, key: str, share: float = 1) -> int:
        """The largest max_seq_len or max_batch_size that takes at most that share of the free memory, or 0."""
        context = self.facts_of(config.model, config.revision).spec.context
        values = range(2, context + 1) if key == "max_seq_len" else range(1, LARGEST_BATCH + 1)

        def is_too_large(value: int) -> bool:
            return self.plan(config.model_copy(update={key: value})).fullest.share > share

        count = bisect.bisect_left(values, True, key=is_too_large)
        return values[count - 1] if count else 0
