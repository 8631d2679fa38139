"""The memory that a front's models share, and what the planner says that each will take of it."""

from collections.abc import Sequence
from dataclasses import replace

from llama_wizard import checkpoint, hub
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file import model_files
from llama_wizard.errors import MachineError
from llama_wizard.providers.engines import engine_here
from llama_wizard.providers.reference.kernels.machine import Machine, this_machine
from llama_wizard.providers.registry import PROVIDERS
from llama_wizard.server.front.host import Memory
from llama_wizard.wizard.actions.sizing import sized
from llama_wizard.wizard.plan import fit

_UNPLANNED_PROCESS_BYTES = 600 * 2**20  # about what torch and transformers take


def _card_names(machine: Machine) -> list[str]:
    return ["mps" if gpu.platform == "mps" else f"cuda:{index}" for index, gpu in enumerate(machine.gpus)]


def _free_on(machine: Machine) -> dict[str, int]:
    cards = {name: gpu.free_bytes for name, gpu in zip(_card_names(machine), machine.gpus, strict=True)}
    return {"cpu": machine.free_memory or 0, **cards}


def _estimate(distribution: Distribution, capacity: Memory) -> Memory:
    """For a provider that the planner doesn't know. vLLM takes nearly all of a card, whatever the model."""
    files = model_files.named_by(distribution)
    if not files or distribution.provider.type == "ray":  # it runs elsewhere
        return {}
    if PROVIDERS[distribution.provider.type].brings_cuda and len(capacity) > 1:
        return {device: size for device, size in capacity.items() if device != "cpu"}
    folder = hub.find_on_disk(files[0].name, files[0].revision)
    stored = sum(file.stat().st_size for file in checkpoint.weight_files(folder)) if folder else 0
    return {"cpu": min(2 * stored + _UNPLANNED_PROCESS_BYTES, capacity["cpu"])}  # 16-bit weights may be widened


class Room:
    """Counts by plans, not by what is free: the system calls mapped weights and an unfilled KV cache free."""

    def __init__(self) -> None:
        self._free_when_empty: dict[str, int] = {}

    def machine(self, distribution: Distribution, held: Sequence[Memory]) -> Machine:
        """This machine as it would be with every model unloaded."""
        machine = this_machine(uses_our_torch=distribution.environment.type == "current")
        free = _free_on(machine)
        if not held:
            self._free_when_empty = dict(free)
        for device, now in free.items():
            # Other programs may have taken or freed memory since the machine was last empty.
            most = now + sum(each.get(device, 0) for each in held)
            free[device] = min(max(self._free_when_empty.get(device, most), now), most)
        cards = zip(_card_names(machine), machine.gpus, strict=True)
        gpus = tuple(replace(gpu, free_bytes=free[name]) for name, gpu in cards)
        return replace(machine, free_memory=free["cpu"], gpus=gpus)

    def plan(self, distribution: Distribution, held: Sequence[Memory]) -> tuple[Distribution, Memory, Memory]:
        """The distribution with its sizes chosen, what it needs, and what all models together may take."""
        machine = self.machine(distribution, held)
        capacity = _free_on(machine)
        planner = fit.planner_for(distribution, machine)
        distribution = sized(distribution, serves=True, planner=planner, is_on_disk=True)
        if not (config := engine_here(distribution.provider)):
            return distribution, _estimate(distribution, capacity), capacity
        plan = planner.plan(config)
        needs = {}
        for need in plan.needs:
            # A CPU's cache takes memory only as it fills, so there a model may run alone without room for all of it.
            least = need.total_bytes - (need.kv_cache_bytes if need.device == "cpu" else 0)
            if least > capacity[need.device]:
                raise MachineError(fit.shortfall(plan), "`llama plan` shows what would fit.")
            needs[need.device] = min(need.total_bytes, capacity[need.device])
        return distribution, needs, capacity
