"""A model's config, read into the data that drives the one decoder."""

from pathlib import Path
from typing import Any

from llama_wizard.architecture.families import FAMILIES
from llama_wizard.architecture.foreign import guess_spec, require_causal
from llama_wizard.architecture.spec import ModelSpec
from llama_wizard.checkpoint import read_config
from llama_wizard.checkpoint.values import UnimplementedError, Values

__all__ = ["ModelSpec", "read_spec", "spec_from"]


def spec_from(written: dict[str, Any], model: str) -> ModelSpec:
    """From the content of a config.json. `model` is the name to use in errors."""
    config = Values(written, model)
    if not config.flag("is_causal", True):
        raise config.refuse("is_causal", "a causal language model")
    try:
        if (family := config.text("model_type")) not in FAMILIES:
            raise config.unimplemented("model_type")
        if config.get("per_layer_config"):
            raise config.unimplemented("per_layer_config")
        return FAMILIES[family](config)
    except UnimplementedError as feature:
        require_causal(config)
        return guess_spec(config, f"our decoder does not implement {feature}")


def read_spec(folder: Path, model: str) -> ModelSpec:
    return spec_from(read_config(folder, model), model)
