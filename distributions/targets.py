"""Reads a command's TARGET: a distribution's name or file, or any name of a model."""

from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import Answers, from_answers, with_answers
from llama_wizard.distributions.yaml_file import Notify, log_note, read_distribution
from llama_wizard.errors import BadInputError
from llama_wizard.files import expand, is_file
from llama_wizard.gguf.header import is_gguf
from llama_wizard.model_names import resolve_model
from llama_wizard.other_apps.ollama import is_manifest
from llama_wizard.providers.coercion import keyword

_WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pth")


def _holds_weights(target: str) -> bool:
    return target.lower().endswith(_WEIGHT_SUFFIXES) or is_gguf(expand(target)) or is_manifest(expand(target))


def resolve_target(target: str, flags: Answers, notify: Notify = log_note) -> Distribution:
    """Flags beat what the target says."""
    if store.exists(target):
        return with_answers(store.load(target), flags)
    if (target.lower().endswith((".yaml", ".yml")) or is_file(target)) and not _holds_weights(target):
        return read_distribution(expand(target), flags, notify)
    try:
        model = target if keyword(flags.get("provider")) == "remote" else resolve_model(target)
    except BadInputError as error:
        if is_file(target):
            raise
        raise BadInputError(
            f"No distribution, file or model is called {target!r}.",
            f"{store.did_you_mean(target)}{error.fix} `llama list` shows your distributions.",
        ) from None
    return from_answers({"model": model, **flags})
