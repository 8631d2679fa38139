"""A provider's config in the engine's terms. The planner and the engine start from the same settings."""

from llama_wizard.architecture import ModelSpec
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.model.decision import Device, Settings
from llama_wizard.providers.reference.model.limits import Limits


def settings_for(config: ReferenceConfig, spec: ModelSpec, device: Device) -> Settings:
    """Without the adapter's folder, which may need a download."""
    limits = Limits(config.length_for(spec), config.max_batch_size, kv_cache_tokens=config.kv_cache_tokens)
    return Settings(
        limits=device.limits(limits),
        scheme=config.quantization.scheme(),
        auto=config.quantization.type == "auto",
        device=device.name,
        kv_cache_format=config.kv_cache_format(),
        threads=config.threads,
        trust_remote_code=config.trust_remote_code,
        offload=config.offload,
    )
