"""A PEFT adapter's settings, and the file that holds its tensors."""

import math
import re
from pathlib import Path

from llama_wizard.checkpoint.containers import ADAPTER_CONFIG_FILE, ADAPTER_FILES
from llama_wizard.checkpoint.values import Values
from llama_wizard.files import read_model_json

_TYPES = ("LORA", "IA3", "TRAINABLE_TOKENS")
# Variants of LoRA that depend on the input, change the model's layers, or need more than the adapter's tensors.
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "layer_replication",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# Of these, PiSSA and OLoRA subtract their starting values from the model's weights, and merging repeats that.
# The initializations left out subtract something that depends on training data or on random numbers.
_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora")
_MERGE_IT = "a model that PEFT has merged it into (`merge_and_unload`)"


def read_adapter_config(folder: Path) -> Values:
    """Refuses, by name, a kind of adapter that can't be merged into the model's weights."""
    config = Values(read_model_json(folder / ADAPTER_CONFIG_FILE), str(folder), ADAPTER_CONFIG_FILE)
    if config.text("peft_type", "LORA").upper() not in _TYPES:
        raise config.refuse("peft_type", f"a LoRA, IA3 or trainable-tokens adapter, or {_MERGE_IT}")
    if config.text("task_type", "CAUSAL_LM") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise config.refuse("task_type", "an adapter that was trained to generate text")
    for key in _UNMERGEABLE:
        if config.get(key):
            raise config.refuse(key, f"an adapter without it, or {_MERGE_IT}")
    if initialization(config) not in _INITIALIZATIONS:
        raise config.refuse(
            "init_lora_weights", "it converted to a plain LoRA, since that initialization changed the model's weights"
        )
    return config


def initialization(config: Values) -> object:
    method = config.get("init_lora_weights", True)
    return method.lower() if isinstance(method, str) else method


def adapter_file(folder: Path) -> Path:
    return next((folder / name for name in ADAPTER_FILES if (folder / name).exists()), folder / ADAPTER_FILES[0])


def lora_scale(config: Values, module: str, rank: int) -> float:
    """What the product of a module's two factors is multiplied by. `module` is spelled as in the adapter."""
    if is_target_parameter(config, f"{module}.weight"):
        module = f"{module}.weight"
    alphas = config.section("alpha_pattern")
    try:
        pattern = next((key for key in alphas.written if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    except re.error as error:
        raise config.refuse("alpha_pattern", "regular expressions there") from error
    alpha = alphas.number(pattern) if pattern else config.number("lora_alpha", 8)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)


def trained_tokens(config: Values, module: str) -> list[int]:
    """The tokens whose rows of this embedding or head the adapter replaces."""
    key = "token_indices" if config.get("token_indices") else "trainable_token_indices"
    tokens = config.get(key)
    if isinstance(tokens, dict):
        tokens = next((each for ending, each in tokens.items() if module.endswith(ending)), None)
    if not isinstance(tokens, list) or not tokens or not all(type(token) is int and token >= 0 for token in tokens):
        raise config.refuse(key, f"a list of token ids there for {module}")
    return tokens


def is_saved_whole(config: Values, module: str) -> bool:
    """Whether PEFT trained a copy of this module, which unties it from any module that shared its weight."""
    return module.endswith(tuple(_names(config, "modules_to_save")))


def is_target_parameter(config: Values, name: str) -> bool:
    """Whether PEFT adapted this parameter directly, as it does where there is no linear layer to wrap."""
    return any(f".{name}".endswith(f".{target}") for target in _names(config, "target_parameters"))


def _names(config: Values, key: str) -> list[str]:
    names = config.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise config.refuse(key, "a list of names there")
    return names
