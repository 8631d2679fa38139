"""Multimodal models, whose config wraps that of a text model. Only the text model is run."""

from dataclasses import replace

from llama_wizard.architecture.families import FAMILIES
from llama_wizard.architecture.spec import ModelSpec
from llama_wizard.checkpoint.values import Values

_ROOTS = ("language_model.model.", "model.language_model.", "model.text_model.", "language_model.", "model.")
_TOWERS = (
    "vision_tower",
    "vision_model",
    "visual",
    "audio_tower",
    "multi_modal_projector",
    "connector",
    "embed_vision",
    "embed_audio",
)
# Wrappers' configs, such as LLaVA's, leave out the sizes that are transformers' defaults for the family.
_LLAMA_SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_DEFAULT_SIZES = {
    "llama": _LLAMA_SIZES,
    "mistral": _LLAMA_SIZES | {"intermediate_size": 14336},
    "qwen2": _LLAMA_SIZES | {"vocab_size": 151936, "intermediate_size": 22016},
}


def text_config(config: Values) -> Values | None:
    """That of the text model inside, if it is of a family that our decoder has."""
    own_type = f"{config.text('model_type')}_text"
    if config.get("text_config") is None:
        # Qwen2-VL's first configs have the text model's settings at the top.
        text = Values(config.written | {"model_type": own_type}, config.source)
    else:
        text = config.section("text_config").over(model_type=own_type)
        if text.get("model_type") == config.get("model_type"):
            text = Values(text.written | {"model_type": own_type}, config.source)
    if (family := text.text("model_type")) not in FAMILIES:
        return None
    return text.over(**_DEFAULT_SIZES.get(family, {}))


def wrapped(spec: ModelSpec, config: Values) -> ModelSpec:
    """`spec` is the text model's, and `config` the wrapper's."""
    names = replace(
        spec.names,
        roots=_ROOTS,
        heads=("lm_head", "language_model.lm_head"),
        unused=tuple(f"{prefix}{tower}." for prefix in ("", "model.") for tower in _TOWERS),
    )
    tied_head = spec.tied_head or config.flag("tie_word_embeddings", False)
    return replace(spec, names=names, tied_head=tied_head, is_multimodal=True)
