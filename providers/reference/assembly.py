"""From the provider's config to its loaded models and their text handling."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from llama_wizard import hub
from llama_wizard.architecture import ModelSpec, read_spec
from llama_wizard.errors import BadInputError
from llama_wizard.providers.protocol import Reporter
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.machine import find_device
from llama_wizard.providers.reference.loading.load import LoadedModel, Settings, load_model
from llama_wizard.providers.reference.model.decision import Device
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.planner.settings import settings_for
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.units import counted, format_bytes, format_speed

if TYPE_CHECKING:
    from llama_wizard.providers.reference.parallel.leader import Ranks


@dataclass(frozen=True)
class Assembled:
    """All that a provider runs."""

    loaded: LoadedModel
    draft: LoadedModel | None
    text: ModelText
    limits: Limits
    summary: str
    ranks: "Ranks | None"  # None for a model that is not split


def _settings(config: ReferenceConfig, spec: ModelSpec, device: Device) -> Settings:
    adapter = hub.fetch_adapter(config.adapter) if config.adapter else None
    return replace(settings_for(config, spec, device), adapter=adapter)


def engine_settings(config: ReferenceConfig, folder: Path) -> Settings:
    return _settings(config, read_spec(folder, config.model), find_device(config.device))


def _offload_summary(loaded: LoadedModel) -> str:
    if not (offload := loaded.decision.offload):
        return ""
    from llama_wizard.providers.reference.planner.speed import offloaded_speed

    speed = offloaded_speed(loaded.spec, loaded.decision, loaded.threads)
    part = f"{offload} ({format_bytes(offload.weights_bytes)}, {counted(loaded.threads, 'thread')})"
    return f" The CPU runs {part}." + (f" Expect about {format_speed(speed)}." if speed else "")


def _summary(loaded: LoadedModel, draft: LoadedModel | None, ranks: int) -> str:
    backend, scheme = loaded.backend, loaded.decision.scheme
    models = [loaded, draft] if draft else [loaded]
    cache_format = loaded.cache.format.replace("e4m3", "fp8")
    kernel = backend.kernel_name(scheme) + (" under transformers" if loaded.spec.fallback else "")
    place = f"{backend.device} (kernel {kernel})"
    if backend.device == "cpu":
        place = f"the CPU ({counted(loaded.threads, 'thread')}, kernel {kernel})"
    if ranks > 1:
        place += f" as {ranks} ranks"
    weights = format_bytes(sum(model.weights_bytes for model in models))
    cache = format_bytes(sum(model.kv_cache_bytes for model in models))
    return (
        f"Running in {loaded.decision.label} on {place}, with {weights} of weights"
        f"{' including the draft' if draft else ''} and up to {cache} of {cache_format} KV cache."
        f"{_offload_summary(loaded)}"
    )


def _load_draft(name: str, text: ModelText, settings: Settings, reporter: Reporter) -> LoadedModel:
    folder = hub.fetch(name)
    if not text.shares_vocabulary(ModelText(folder)):
        raise BadInputError(
            f"draft_model {name} has a different vocabulary from the model.",
            "Choose a smaller model of the same family.",
        )
    settings = replace(settings, adapter=None, trust_remote_code=False)  # both were given for the model alone
    return load_model(name, folder, replace(settings, offload="none"), reporter.warn, reporter.progress)


def _with_room_for_draft(name: str | None, settings: Settings, device: Device) -> Settings:
    if not (name and device.gpu):
        return settings
    from llama_wizard.providers.reference.planner import facts, needs

    draft = facts.from_folder(hub.fetch(name), name)
    return replace(settings, reserved_bytes=needs.draft_card_bytes(name, draft, settings, device))


def _prepare(config: ReferenceConfig, reporter: Reporter) -> tuple[Path, ModelSpec, Device]:
    """Downloads the model. What only torch or transformers can tell is wrong fails before that."""
    device = find_device(config.device)
    for note in device.notes:
        reporter.warn(note)
    if config.tensor_parallel_size > 1:
        from llama_wizard.providers.reference.parallel.devices import rank_devices

        rank_devices(device.name, config.tensor_parallel_size)
    if not (folder := hub.find_on_disk(config.model, config.revision)):
        config.check()  # some faults are known without asking the Hub
        folder = hub.fetch_config(config.model, config.revision)
    if (spec := read_spec(folder, config.model)).fallback:
        from llama_wizard.providers.reference.fallback.skeleton import require_known

        require_known(config.model, folder, config.trust_remote_code)
    config.download(reporter)
    return hub.fetch(config.model, config.revision), spec, device


def fetch_checked(config: ReferenceConfig, reporter: Reporter) -> Path:
    """The model's folder."""
    return _prepare(config, reporter)[0]


def _start_ranks(size: int) -> "Ranks | None":
    if size == 1:
        return None
    from llama_wizard.providers.reference.parallel.leader import Ranks  # needs torch, as a warm start does not

    return Ranks(size)


def assemble(config: ReferenceConfig, reporter: Reporter) -> Assembled:
    folder, spec, device = _prepare(config, reporter)
    settings = _with_room_for_draft(config.draft_model, _settings(config, spec, device), device)
    text = ModelText(folder, settings.adapter)
    for warning in text.warnings():
        reporter.warn(warning)
    ranks = _start_ranks(config.tensor_parallel_size)
    try:
        load = ranks.load if ranks else load_model
        loaded = load(config.model, folder, settings, reporter.warn, reporter.progress)
        settings = replace(settings, limits=loaded.decision.limits(settings.limits))
        draft = _load_draft(config.draft_model, text, settings, reporter) if config.draft_model else None
    except BaseException:
        if ranks:
            ranks.close()
        raise
    return Assembled(loaded, draft, text, settings.limits, _summary(loaded, draft, config.tensor_parallel_size), ranks)
