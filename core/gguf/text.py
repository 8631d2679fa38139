"""The text files of a GGUF: its tokenizer, chat templates and generation settings, as transformers keeps them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llama_wizard.gguf.vocabulary import Vocabulary
from llama_wizard.other_apps import modelfile
from llama_wizard.other_apps.ollama import OllamaModel
from llama_wizard.text_files import (
    DEFAULT_TEMPLATE,
    GENERATION_CONFIG,
    OWN_SETTINGS,
    TOKENIZER_CONFIG,
    TOKENIZER_FILE,
)

VERSION = 1  # raise it when the same GGUF would give other files, so that the stored ones are made again

_TEMPLATE_KEY = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos"}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "mirostat": "mirostat",
    "xtc_probability": "xtc_probability",
}


def check_vocabulary(metadata: Mapping[str, Any], source: str) -> None:
    """Refuses a tokenizer or pre-tokenizer that we lack. It reads none of the lists, so it takes no time."""
    Vocabulary(metadata, source)


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    return {
        key.removeprefix(_TEMPLATE_KEY).removeprefix(".") or DEFAULT_TEMPLATE: source
        for key, source in metadata.items()
        if f"{key}.".startswith(f"{_TEMPLATE_KEY}.") and isinstance(source, str) and source.strip()
    }


def _starting_with(begin: str | None, template: str) -> str:
    """llama.cpp and Ollama add the start token themselves, so a template written for them may leave it out."""
    if not begin or begin in template or "bos_token" in template:
        return template
    return "{{ bos_token }}" + template


def text_files(metadata: Mapping[str, Any], source: str, ollama: OllamaModel | None = None) -> dict[str, str]:
    """The content of each file, by its name. `source` names the model in errors."""
    vocabulary = Vocabulary(metadata, source)
    roles = {name: token for name, role in _ROLES.items() if (token := vocabulary.token_of(role))}
    templates = _templates(metadata)
    own: dict[str, Any] = {"warnings": vocabulary.warnings(), "infill_marks": vocabulary.infill_marks}
    parameters = {name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
    if ollama:
        # Ollama's first manifests don't say which of Gemma 4's two formats. The small models embed for each layer.
        if ollama.renderer == "gemma4" and not metadata.get("gemma4.embedding_length_per_layer_input"):
            ollama = replace(ollama, renderer="gemma4-large")
        choice = modelfile.choose_templates(ollama, templates, vocabulary.begin, roles.get("eos_token"))
        templates = choice.templates
        own["warnings"] += choice.warnings
        own |= {"chat_fault": choice.fault, "system": ollama.system, "messages": ollama.messages}
        parameters |= ollama.parameters
    sampling = modelfile.read_parameters(parameters)
    own["warnings"] += sampling.warnings
    own["sampling"] = sampling.others

    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    if templates:
        config["chat_template"] = [
            {"name": name, "template": _starting_with(vocabulary.begin, template)}
            for name, template in templates.items()
        ]
    generation = {
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": vocabulary.end_ids,
        **sampling.generation_config,
        OWN_SETTINGS: {key: value for key, value in own.items() if value},
    }
    return {
        TOKENIZER_FILE: json.dumps(vocabulary.tokenizer_json(), ensure_ascii=False, separators=(",", ":")),
        TOKENIZER_CONFIG: json.dumps(config, indent=2),
        GENERATION_CONFIG: json.dumps(generation, indent=2),
    }
