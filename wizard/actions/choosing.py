"""Chooses the GGUF file that a name leaves open. The choice goes into the distribution, so a saved one keeps it."""

import math
from contextlib import suppress

from llama_wizard import hub, other_apps
from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import Answers
from llama_wizard.distributions.file.model_files import ModelFiles, named_by
from llama_wizard.distributions.targets import resolve_target
from llama_wizard.errors import UserError
from llama_wizard.gguf import names
from llama_wizard.gguf.names import Variant
from llama_wizard.model_names import is_local, shown_name
from llama_wizard.providers.reference.config import EngineConfig, ReferenceConfig
from llama_wizard.providers.reference.kernels.machine import Machine
from llama_wizard.providers.reference.planner.plan import Plan, Planner
from llama_wizard.units import format_bytes
from llama_wizard.wizard import output

_COMFORTABLE_SHARE = 0.8  # of the free memory, which leaves room for a longer context
_ASKS_FOR_THE_ORIGINAL = ("model", "revision", "quantization", "adapter", "trust_remote_code")


def _with_model(distribution: Distribution, field: str, model: str) -> Distribution:
    return distribution.model_copy(update={"provider": distribution.provider.model_copy(update={field: model})})


class _Trials:
    """Plans a config with each choice in turn. Each plan may read a header from the Hub, so few are made."""

    def __init__(self, planner: Planner, config: ReferenceConfig, choices: dict[str, Variant]) -> None:
        self._planner, self._config = planner, config
        self._names = {variant: name for name, variant in choices.items()}

    def _plan(self, variant: Variant, **changes: str) -> Plan | None:
        try:
            return self._planner.plan(self._config.model_copy(update={"model": self._names[variant], **changes}))
        except hub.ModelUnreachableError:
            raise
        except UserError:  # it may have a type that we don't run, where the next has none
            return None

    def _memory(self) -> tuple[float, float]:
        """What is free on the model's own devices, and with the host's memory added for offload."""
        machine = self._planner.machine
        host = math.inf if machine.free_memory is None else machine.free_memory
        if not (gpu := machine.device_for(self._config.device).gpu):
            return host, host
        cards = gpu.free_bytes * self._config.tensor_parallel_size
        return cards, cards + host

    def best(self) -> tuple[Variant, str]:
        """With the reason for it. One above the usual must leave memory to spare, and need no offload."""
        ranked = names.best_first(self._names)
        usual, (own, in_all) = names.usual(ranked), self._memory()
        better, others = ranked[: ranked.index(usual)], ranked[ranked.index(usual) :]
        for variant in (each for each in better if each.size <= _COMFORTABLE_SHARE * own):
            if (plan := self._plan(variant, offload="none")) and plan.fits_within(_COMFORTABLE_SHARE):
                return variant, "the best that fits"
        for variant in (each for each in others if each.size <= in_all):
            if (plan := self._plan(variant)) and plan.fits:
                return variant, "the best that fits"
            if variant == usual and not plan:  # then the fault is the model's, and every file has it
                return usual, "the usual one"
        return usual, "the usual one, since none fits"


def _choose(distribution: Distribution, files: ModelFiles, choices: dict[str, Variant], machine: Machine | None) -> str:
    """Says which it chose."""
    # Every `llama run` waits for this module's imports, and few have a file to choose.
    from llama_wizard.providers.engines import engine_of
    from llama_wizard.wizard.plan.fit import planner_for

    variant, reason = names.usual(choices.values()), "the usual one"
    if len(choices) > 1 and files.field == "model" and (config := engine_of(distribution.provider)):
        with suppress(UserError):  # the command itself reports a device that is absent, or a Hub that is down
            variant, reason = _Trials(planner_for(distribution, machine), config, choices).best()
    chosen = next(name for name, each in choices.items() if each == variant)
    size = f" ({format_bytes(variant.size)})" if variant.size else ""
    others = ", ".join(each.label for each in names.best_first(choices.values()) if each != variant)
    among = "on disk" if hub.find_gguf(chosen, files.revision) else "on the Hub"
    output.say(f"Using {chosen}{size}" + (f": {reason}. Also {among}: {others}." if others else "."), "dim")
    return chosen


def with_files_chosen(distribution: Distribution, machine: Machine | None = None) -> Distribution:
    """A repository or folder of GGUF files gives way to one of them. `machine` is this one unless it is given."""
    if not isinstance(distribution.provider, EngineConfig):
        return distribution
    for files in reversed(named_by(distribution)):  # the draft first, since the model's plan counts it
        if files.field != "adapter" and (choices := hub.gguf_choices(files.name, files.revision)):
            distribution = _with_model(distribution, files.field, _choose(distribution, files, choices, machine))
    return distribution


def _copy_in_another_app(target: str, model: str) -> str | None:
    """What Ollama or LM Studio has under that name, if we would have to download the model, and can run their copy."""
    if is_local(model):
        return None
    with suppress(UserError):
        if not hub.find_on_disk(model) and (found := other_apps.find(target)) and hub.find_on_disk(str(found.path)):
            return str(found.path)
    return None


def target_to_run(target: str, flags: Answers, machine: Machine | None = None) -> Distribution:
    """As `resolve_target`, down to the file. A copy that is on disk already is preferred to a download."""
    distribution = resolve_target(target, flags)
    config = distribution.provider
    is_open = not store.exists(target) and flags.keys().isdisjoint(_ASKS_FOR_THE_ORIGINAL)
    if is_open and isinstance(config, ReferenceConfig) and (copy := _copy_in_another_app(target, config.model)):
        output.say(f"Using {shown_name(copy)}, which is on disk. `llama pull {config.model}` gets the Hub's.", "dim")
        distribution = _with_model(distribution, "model", copy)
    return with_files_chosen(distribution, machine)
