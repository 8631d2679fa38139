"""What an Ollama model's parameters and template mean to us."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llama_wizard.errors import OptionError
from llama_wizard.generation import Sampling
from llama_wizard.other_apps.go_template import UntranslatableError, translate
from llama_wizard.other_apps.ollama import OllamaModel
from llama_wizard.text_files import DEFAULT_TEMPLATE, bundled_template

_IN_GENERATION_CONFIG = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
}
_OTHERS = {
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "seed": "seed",
    "num_predict": "max_tokens",
}
# Samplers that we lack, with the value that turns each off.
_LACKING = {"mirostat": 0, "typical_p": 1, "tfs_z": 1, "xtc_probability": 0}
_GEMMA4_RENDERERS = ("gemma4", "gemma4-small", "gemma4-large")
_WORD = re.compile(r"[^\W\d_]+")


@dataclass
class Parameters:
    """A model's default sampling."""

    generation_config: dict[str, Any] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)  # fields of `Sampling` that transformers lacks
    warnings: list[str] = field(default_factory=list)


def _is_valid(name: str, value: object) -> bool:
    setting: dict[str, Any] = {name: value}
    try:
        Sampling(**setting)
    except (OptionError, TypeError):
        return False
    return True


def read_parameters(written: Mapping[str, Any]) -> Parameters:
    """`written` has Ollama's names. Those about the machine, such as num_ctx and num_gpu, are left to the planner."""
    read = Parameters()
    ignored = [name for name, off in _LACKING.items() if written.get(name) not in (None, off)]
    for names, settings in ((_IN_GENERATION_CONFIG, read.generation_config), (_OTHERS, read.others)):
        for name, ours in names.items():
            value = written.get(name)
            means_none = name in ("seed", "num_predict") and isinstance(value, int) and value < int(name != "seed")
            if value is None or means_none:
                continue
            if not _is_valid(ours, value):
                ignored.append(name)
            else:  # a GGUF's float32 holds 0.6 as 0.60000002
                settings[ours] = float(f"{value:.7g}") if isinstance(value, float) else value
    if isinstance(stops := written.get("stop"), list):
        read.generation_config["stop_strings"] = stops
    for name in ignored:
        read.warnings.append(f"This model sets {name} to {written[name]!r:.40}, which llama-wizard can't apply.")
    return read


@dataclass(frozen=True)
class TemplateChoice:
    """The Jinja templates that an Ollama model chats with."""

    templates: dict[str, str]
    warnings: tuple[str, ...] = ()
    fault: str | None = None  # why it can't chat


def _for_renderer(name: str) -> TemplateChoice:
    """A renderer is code inside Ollama. We have a template for Gemma 4's, whose GGUF often has none."""
    if name not in _GEMMA4_RENDERERS:
        return TemplateChoice({}, fault=f"This model's chat format, {name!r:.40}, exists only inside Ollama.")
    is_large = name == "gemma4-large"
    return TemplateChoice({DEFAULT_TEMPLATE: f"{{% set is_large = {is_large} %}}\n{bundled_template('gemma4')}"})


def choose_templates(model: OllamaModel, in_gguf: dict[str, str], begin: str | None, end: str | None) -> TemplateChoice:
    """The GGUF's own template is its publisher's. The Modelfile's wins only if it writes words that the other lacks.

    `begin` is the token that Ollama puts before every prompt, and `end` is what a Jinja template calls eos_token.
    """
    published = in_gguf.get(DEFAULT_TEMPLATE)
    if model.renderer and not published:
        return _for_renderer(model.renderer)
    if model.renderer or not model.template.strip():
        return TemplateChoice(in_gguf)
    try:
        translation = translate(model.template)
    except UntranslatableError as error:
        problem = f"This model's Ollama TEMPLATE can't be translated, because of {error}."
        if published:
            return TemplateChoice(in_gguf, (f"{problem} The GGUF's own template is used.",))
        return TemplateChoice({}, fault=problem)
    if not translation.plain_text.strip():  # as in `{{ .Prompt }}`, which Ollama gives a model that has no template
        return TemplateChoice(in_gguf)
    if published:
        # In Jinja's source a line break may be written \n, right before a word.
        known = " ".join([published.replace("\\n", " "), begin or "", end or "", "system user assistant"])
        if set(_WORD.findall(translation.plain_text)) <= set(_WORD.findall(known)):
            return TemplateChoice(in_gguf)
    start = "{{ bos_token }}" if begin and not translation.plain_text.startswith(begin) else ""
    return TemplateChoice({DEFAULT_TEMPLATE: start + translation.jinja})
