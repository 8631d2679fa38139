"""From the provider's config to its loaded models and their text handling."""

from dataclasses import dataclass, replace
from pathlib import Path

from llama_wizard import gpu_kernels, hub
from llama_wizard.architecture import read_spec
from llama_wizard.errors import BadInputError
from llama_wizard.providers.protocol import Reporter
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.choose import choose_device
from llama_wizard.providers.reference.loading.load import LoadedModel, Settings, load_model
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.parallel.devices import rank_devices
from llama_wizard.providers.reference.parallel.leader import Ranks
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.units import format_bytes


@dataclass(frozen=True)
class Parts:
    loaded: LoadedModel
    draft: LoadedModel | None
    text: ModelText
    limits: Limits
    summary: str
    ranks: Ranks


def engine_settings(config: ReferenceConfig, folder: Path) -> Settings:
    limits = Limits(config.context_length(folder), config.max_batch_size)
    if choose_device(config.device, warn=lambda message: None).type == "cuda":
        limits = replace(
            limits,
            prefill_tokens=gpu_kernels.PREFILL_TOKENS,
            prefill_tokens_beside_decoding=gpu_kernels.PREFILL_TOKENS_BESIDE_DECODING,
        )
    return Settings(
        limits=limits,
        scheme=config.quantization.scheme(),
        auto=config.quantization.type == "auto",
        device=config.device,
        kv_cache_format=config.kv_cache_format(),
        threads=config.threads,
        adapter=hub.fetch_adapter(config.adapter) if config.adapter else None,
        trust_remote_code=config.trust_remote_code,
    )


def _summary(loaded: LoadedModel, draft: LoadedModel | None, ranks: int) -> str:
    backend, scheme = loaded.choice.backend, loaded.choice.scheme
    models = [loaded, draft] if draft else [loaded]
    threads = f" ({loaded.threads} thread{'s' * (loaded.threads > 1)})" if backend.device.type == "cpu" else ""
    split = f" x {ranks} ranks" if ranks > 1 else ""
    cache_format = loaded.cache.format.replace("e4m3", "fp8")
    kernel = backend.kernel_name(scheme) + (" under transformers" if loaded.spec.fallback else "")
    return (
        f"device {backend.device}{threads}{split} | kernel {kernel} | quantization {scheme} | "
        f"memory {format_bytes(sum(model.weights_bytes for model in models))} weights"
        f"{' with the draft' if draft else ''} + up to "
        f"{format_bytes(sum(model.kv_cache_bytes for model in models))} {cache_format} KV cache"
    )


def _load_draft(name: str, text: ModelText, settings: Settings, reporter: Reporter) -> LoadedModel:
    folder = hub.fetch(name)
    ours, theirs = (each.tokenizer.get_vocab(with_added_tokens=False) for each in (text, ModelText(folder)))
    if ours != theirs:
        raise BadInputError(
            f"draft_model {name} has a different vocabulary from the model.",
            "Choose a smaller model of the same family.",
        )
    settings = replace(settings, adapter=None, trust_remote_code=False)  # both were given for the model alone
    return load_model(name, folder, settings, reporter.warn, reporter.progress)


def fetch_checked(config: ReferenceConfig, reporter: Reporter) -> Path:
    """The model's folder. What only torch or transformers can tell is wrong fails before the download."""
    rank_devices(config.device, config.tensor_parallel_size, warn=lambda message: None)
    config.check()
    folder = hub.fetch_config(config.model, config.revision)
    if read_spec(folder, config.model).fallback:
        from llama_wizard.providers.reference.fallback.skeleton import require_known

        require_known(config.model, folder, config.trust_remote_code)
    config.download(reporter)
    return hub.fetch(config.model, config.revision)


def assemble(config: ReferenceConfig, reporter: Reporter) -> Parts:
    folder = fetch_checked(config, reporter)
    settings, text = engine_settings(config, folder), ModelText(folder)
    ranks = Ranks(config.tensor_parallel_size)
    try:
        loaded = ranks.load(config.model, folder, settings, reporter.warn, reporter.progress)
        draft = _load_draft(config.draft_model, text, settings, reporter) if config.draft_model else None
    except BaseException:
        ranks.close()
        raise
    return Parts(loaded, draft, text, settings.limits, _summary(loaded, draft, ranks.size), ranks)
