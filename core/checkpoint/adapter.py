"""A PEFT adapter's settings."""

from pathlib import Path

from llama_wizard.checkpoint.containers import ADAPTER_CONFIG_FILE
from llama_wizard.checkpoint.values import Values
from llama_wizard.files import read_model_json

# Variants that are no sum of the model's own weights and a product.
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def read_adapter_config(folder: Path) -> Values:
    config = Values(read_model_json(folder / ADAPTER_CONFIG_FILE), str(folder), ADAPTER_CONFIG_FILE)
    if config.text("peft_type", "LORA").upper() != "LORA":
        raise config.refuse("peft_type", "a LoRA adapter")
    for key in _UNMERGEABLE:
        if config.get(key):
            raise config.refuse(key, "an adapter without it, or a model that PEFT has merged it into")
    if config.get("init_lora_weights", True) not in _STARTS_THAT_KEEP_THE_BASE:
        raise config.refuse("init_lora_weights", "it converted to a plain LoRA, since that start changes the model")
    return config
