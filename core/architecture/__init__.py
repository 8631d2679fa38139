"""A model's config, read into the data that drives the one decoder."""

from pathlib import Path
from typing import Any

from llama_wizard.architecture.families import FAMILIES, READS_PER_LAYER_CONFIG
from llama_wizard.architecture.foreign import guess_spec, require_causal
from llama_wizard.architecture.spec import ModelSpec
from llama_wizard.architecture.wrappers import text_config, wrapped
from llama_wizard.checkpoint import read_config
from llama_wizard.checkpoint.values import UnimplementedError, Values

__all__ = ["ModelSpec", "read_spec", "spec_from"]


def _own_spec(config: Values) -> ModelSpec:
    if (family := config.text("model_type")) in FAMILIES:
        if config.get("per_layer_config") and family not in READS_PER_LAYER_CONFIG:
            raise config.unimplemented("per_layer_config")
        return FAMILIES[family](config)
    # A wrapper with code of its own may change what its text model computes.
    if config.get("auto_map") or not (text := text_config(config)):
        raise config.unimplemented("model_type")
    require_causal(config)
    return wrapped(_own_spec(text), config)


def spec_from(written: dict[str, Any], model: str) -> ModelSpec:
    """From the content of a config.json. `model` is the name to use in errors."""
    config = Values(written, model)
    if not config.flag("is_causal", True):
        raise config.refuse("is_causal", "a causal language model")
    try:
        return _own_spec(config)
    except UnimplementedError as feature:
        require_causal(config)
        return guess_spec(config, f"our decoder does not implement {feature}")


def read_spec(folder: Path, model: str) -> ModelSpec:
    return spec_from(read_config(folder, model), model)
