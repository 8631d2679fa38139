"""What each of an adapter's tensors is for, told from its name."""

import re
from dataclasses import dataclass
from typing import Literal

from llama_wizard.checkpoint.stored import StoredTensor

Role = Literal[
    "base",  # the model's own parameter, as it was during training
    "copy",  # a trained copy, used in its place
    "tokens",  # trained rows for some tokens
    "A",  # LoRA's factors
    "embedding_A",
    "B",
    "B_bias",
    "magnitude",  # DoRA's
    "ia3",  # a factor for each output or each input
]


@dataclass(frozen=True)
class ExpertCut:
    """Where some experts' share lies in a LoRA factor that PEFT saved for all the experts of a layer."""

    whole: StoredTensor
    count: int
    expert: int | slice
    outputs: slice
    is_transposed: bool = False  # the model holds these experts as [experts, inputs, outputs]


@dataclass(frozen=True)
class Part:
    """One of an adapter's tensors, with the module that it belongs to as the adapter spells it."""

    tensor: StoredTensor
    module: str
    cut: ExpertCut | None = None  # with one, `tensor` has the shape of the share


Change = dict[Role, Part]

# By how a tensor's name ends: the parameter of its module that it changes, and its role. The first match counts.
_ENDINGS: dict[str, tuple[str, Role]] = {
    "lora_A.weight": ("weight", "A"),
    "lora_B.weight": ("weight", "B"),
    "lora_B.bias": ("bias", "B_bias"),
    "lora_embedding_A": ("weight", "embedding_A"),
    "lora_embedding_B": ("weight", "B"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    "trainable_tokens_delta": ("weight", "tokens"),
    "ia3_l": ("weight", "ia3"),
}
PEFT_PREFIX = "base_model.model."
_WRAPPERS = ("base_layer", "original_module", "token_adapter", "modules_to_save")  # PEFT's, around a module
# Classes of one model nest it differently: with or without a head, and with or without a vision tower.
_OUTER_MODULES = re.compile(r"^((model|language_model|text_model|transformer|gpt_neox|backbone)\.)*|\bvision_model\.")
HEAD = "lm_head"
WRONG_BASE = "Check that the adapter was trained on this model."


def canonical(module: str) -> str:
    """The same for every spelling of one module."""
    module = _OUTER_MODULES.sub("", f"{module}.").removesuffix(".")
    # transformers renames these as it loads a mixture of experts, and PEFT saves the new names.
    module = module.replace(".block_sparse_moe.", ".mlp.").replace(".router.layer", ".router")
    return HEAD if module == "embed_out" else module


def parse_name(name: str) -> tuple[str, str, Role]:
    """The module, parameter and role of one of an adapter's tensors."""
    if ending := next((ending for ending in _ENDINGS if name.endswith(f".{ending}")), None):
        path = name.removesuffix(f".{ending}").split(".")
        parameter, role = _ENDINGS[ending]
    else:
        *path, parameter = name.split(".")
        role = "copy" if "modules_to_save" in path else "base"
    return ".".join(part for part in path if part not in _WRAPPERS), parameter, role
