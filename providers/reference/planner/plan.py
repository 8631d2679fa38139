"""A config set against a machine."""

import bisect
import copy
import functools
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from llama_wizard import checkpoint, hub, weight_cache
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.hardware import Gpu
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.cpu import matrices
from llama_wizard.providers.reference.kernels.machine import Machine, cpu_device, kernel_names
from llama_wizard.providers.reference.model.decision import Decision, Device, Offload, Settings, decide
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.offload import require_offloadable, with_offload
from llama_wizard.providers.reference.model.shares import Share, require_divisible
from llama_wizard.providers.reference.model.widening import widened
from llama_wizard.providers.reference.planner import facts, needs
from llama_wizard.providers.reference.planner.facts import Facts
from llama_wizard.providers.reference.planner.needs import Need, Replicas
from llama_wizard.providers.reference.planner.settings import settings_for
from llama_wizard.providers.reference.planner.speed import estimate_speed

LARGEST_BATCH = 4096
_MOST_PADDING = 4096  # the rows by which two models of one vocabulary may differ, since makers round their tables up


@dataclass(frozen=True)
class Plan:
    """What a config will need on a machine."""

    config: ReferenceConfig
    machine: Machine
    facts: Facts
    decision: Decision
    limits: Limits
    needs: tuple[Need, ...]  # the devices that run the model come first, by rank
    download_bytes: int
    free_disk: int | None  # None on another machine
    replicas: Replicas | None = None
    missing_gpus: int = 0  # for its replicas
    weight_cache_bytes: int = 0  # what the first start adds to the weight cache
    is_warm: bool = False  # the weights are cached already, so a start loads no torch

    @property
    def gpu(self) -> Gpu | None:
        return self.decision.device.gpu

    @property
    def offload(self) -> Offload | None:
        return self.decision.offload

    @property
    def weights_bytes(self) -> int:
        """On all the devices."""
        return sum(need.weights_bytes for need in self.needs)

    @property
    def kernels(self) -> tuple[str, str]:
        """For decoding and for prefill."""
        return kernel_names(self.decision)

    @property
    def quantization(self) -> str:
        """How the weights are held, in words."""
        return self.decision.label

    @property
    def missing_files(self) -> str | None:
        """What the model's folder still needs before it can start."""
        return facts.missing_files(self.facts, self.config.model, bool(self.config.adapter))

    @property
    def fullest(self) -> Need:
        return max(self.needs, key=lambda need: need.share)

    @property
    def caches_weights(self) -> bool:
        return self.decision.caches_weights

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
        return estimate_speed(self.facts, self.decision, self.config.threads or self.machine.threads)


def free_disk(path: Path) -> int:
    """On the disk that holds the path, which need not exist yet."""
    return shutil.disk_usage(next(folder for folder in (path, *path.absolute().parents) if folder.exists())).free


def _require_like_vocabulary(config: ReferenceConfig, model: Facts, draft: Facts) -> None:
    """A start compares the tokenizers themselves. Their sizes tell the plain cases before any download."""
    if not config.adapter and abs(model.spec.vocab_size - draft.spec.vocab_size) > _MOST_PADDING:
        raise BadInputError(
            f"draft_model {config.draft_model} has a different vocabulary from the model.",
            "Choose a smaller model of the same family.",
        )


def _cached_schemes(name: str, model: Facts, folder: Path) -> set[tuple[str | None, str | None]]:
    """The schemes and layouts that the weight cache has the model in, unless its files have changed since."""
    try:
        fingerprint = weight_cache.fingerprint(
            checkpoint.weight_files(folder), (model.spec, model.inventory.quantization)
        )
    except OSError:  # a weight file is missing
        return set()
    files = weight_cache.cached_files()
    return {(file.scheme, file.layout) for file in files if (file.model, file.fingerprint) == (name, fingerprint)}


@dataclass(frozen=True)
class _Load:
    """A model that a start loads: the main one, or the draft."""

    name: str
    facts: Facts
    decision: Decision
    ranks: list[Device]


class Planner:
    """Looks each model up once, so that any number of settings can be tried in no time."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._facts: dict[tuple[object, ...], Facts | UserError] = {}
        self._cached_schemes: dict[tuple[str, Path], set[tuple[str | None, str | None]]] = {}
        self._free_disk = None if machine.name else free_disk(hub.cache_folder())
        self._replicas: Replicas | None = None

    def counting(self, replicas: Replicas | None) -> "Planner":
        """A planner for that many replicas of each config, which shares this one's look-ups."""
        planner = copy.copy(self)
        planner._replicas = replicas
        return planner

    @functools.cached_property
    def _torch_platform(self) -> str:
        """The installed torch's, or for an environment that is yet to be built, the one that suits the cards."""
        suited = next((gpu.platform for gpu in self.machine.gpus if gpu.platform != "mps"), "cpu")
        return self.machine.torch_platform or suited

    def facts_of(
        self, model: str, revision: str | None = None, adapter: str | None = None, trust_remote_code: bool = False
    ) -> Facts:
        if (key := (model, revision, adapter, trust_remote_code)) not in self._facts:
            try:
                stored = facts.look_up(model, revision, here=not self.machine.name)
                self._facts[key] = facts.as_it_will_run(stored, model, adapter, trust_remote_code)
            except UserError as error:
                self._facts[key] = error
        if isinstance(found := self._facts[key], UserError):
            raise found
        return found

    def _main_facts(self, config: ReferenceConfig) -> Facts:
        return self.facts_of(config.model, config.revision, config.adapter, config.trust_remote_code)

    def forget(self) -> None:
        self._facts.clear()
        self._cached_schemes.clear()

    def _is_cached(self, load: _Load) -> bool:
        name, model, decision = load.name, load.facts, load.decision
        if self.machine.name or not (decision.caches_weights and model.is_on_disk and model.folder):
            return False
        if (key := (name, model.folder)) not in self._cached_schemes:
            self._cached_schemes[key] = _cached_schemes(name, model, model.folder)
        label = Share(model.spec, 0, len(load.ranks)).label(str(decision.scheme))
        return (label, matrices.layout_name(decision.device.isa or "")) in self._cached_schemes[key]

    def _needs(self, load: _Load, limits: Limits, is_warm: bool) -> dict[str, Need]:
        """By device."""
        model, decision, ranks = load.facts, load.decision, load.ranks
        cards = [device for device in ranks if device.name.startswith("cuda")]
        devices = {card.name: Need(card.name, card.gpu.free_bytes) for card in cards if card.gpu}
        torch_platform = None if is_warm else self._torch_platform
        devices["cpu"] = needs.host_need(model, decision, self.machine.free_memory, torch_platform, len(ranks))
        for rank, device in enumerate(ranks):
            name = device.name if cards else "cpu"  # an Apple GPU shares the host's memory
            devices[name] = needs.with_share(
                devices[name], model, Share(model.spec, rank, len(ranks)), decision, limits
            )
        devices["cpu"] = needs.with_offloaded(devices["cpu"], model, decision, limits)
        return devices

    def _decide(self, config: ReferenceConfig, model: Facts, settings: Settings, device: Device) -> Decision:
        stored = replace(model.stored_as, is_adapted=bool(config.adapter))
        decision = decide(config.model, model.spec, stored, settings, device)
        if not device.gpu:
            return decision
        if name := config.draft_model:
            reserved = needs.draft_card_bytes(name, self.facts_of(name), settings, device)
            settings = replace(settings, reserved_bytes=reserved)
        if wide := widened(model.spec, settings, decision, device.gpu.free_bytes, config.tensor_parallel_size):
            return wide
        return with_offload(
            config.model,
            model.spec,
            model.weights(decision),
            settings,
            decision,
            host=cpu_device(self.machine.cpu_kernel),
            free_bytes=device.gpu.free_bytes,
            ranks=config.tensor_parallel_size,
        )

    def _replicated(self, plan: Plan, replicas: Replicas) -> Plan:
        """Ray chooses each replica's cards, so each must fit the card with the least free memory."""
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
        model = known or self._main_facts(config)
        require_divisible(config.model, model.spec, config.tensor_parallel_size)
        require_offloadable(config.model, model.spec, config.offload)
        ranks = self.machine.rank_devices(config.device, config.tensor_parallel_size)
        settings = settings_for(config, model.spec, ranks[0])
        decision = self._decide(config, model, settings, ranks[0])
        settings = replace(settings, limits=decision.limits(settings.limits))
        loads = [_Load(config.model, model, decision, ranks)]
        if config.draft_model:  # whole, beside rank 0
            draft = self.facts_of(config.draft_model)
            _require_like_vocabulary(config, model, draft)
            for_draft = decide(config.draft_model, draft.spec, draft.stored_as, settings, ranks[0])
            loads.append(_Load(config.draft_model, draft, for_draft, ranks[:1]))

        uncached = [load for load in loads if config.adapter or not self._is_cached(load)]
        # Ranks talk to each other through torch. A replica or a built environment may have a weight cache of its own.
        runs_here_alone = len(ranks) == 1 and not self._replicas and self.machine.torch_platform is not None
        is_warm = runs_here_alone and not uncached
        devices: dict[str, Need] = {}
        for load in loads:
            for device, need in self._needs(load, settings.limits, is_warm).items():
                devices[device] = devices[device].plus(need) if device in devices else need
        to_download = [load.facts for load in loads if self.machine.name or not load.facts.is_on_disk]
        plan = Plan(
            config,
            self.machine,
            model,
            decision,
            settings.limits,
            tuple(devices.values()),
            download_bytes=sum(each.download_bytes for each in to_download),
            free_disk=self._free_disk,
            weight_cache_bytes=sum(
                needs.weight_cache_bytes(each.facts, each.decision, len(each.ranks)) for each in uncached
            ),
            is_warm=is_warm,
        )
        return self._replicated(plan, self._replicas) if self._replicas else plan

    def largest(self, config: ReferenceConfig, key: str, share: float = 1) -> int:
        """The largest max_seq_len, max_batch_size or kv_cache_tokens within that share of the free memory, or 0."""
        spec = self._main_facts(config).spec
        length = config.length_for(spec)
        values = {
            "max_seq_len": range(2, min(spec.context, config.kv_cache_tokens or spec.context) + 1),
            "max_batch_size": range(1, LARGEST_BATCH + 1),
            "kv_cache_tokens": range(length, length * config.max_batch_size + 1),
        }[key]

        def is_too_large(value: int) -> bool:
            return self.plan(config.model_copy(update={key: value})).fullest.share > share

        if not values or is_too_large(values[0]):  # as is usual when the weights alone are too large
            return 0
        return values[bisect.bisect_left(values, True, key=is_too_large) - 1]
