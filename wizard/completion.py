"""What the shell offers on Tab. Where nothing matches, it falls back to file names."""

from collections.abc import Callable, Iterable

Complete = Callable[[str], list[str]]

WORDS = {
    "quantization": ("auto", "fp8", "int8", "int4", "none", "bf16", "fp16", "fp32", "fp8_tensor", "fp8_block"),
    "device": ("auto", "cpu", "cuda", "mps"),
    "kv_cache_dtype": ("auto", "fp16", "bf16", "fp8"),
    "offload": ("auto", "none", "experts"),
    "speculation": ("auto", "none"),
    "environment": ("current", "venv", "conda", "docker"),
    "provider": ("reference", "remote", "ray", "vllm"),
}


def _starting(words: Iterable[str], incomplete: str) -> list[str]:
    return [word for word in words if word.startswith(incomplete)]


def names(incomplete: str) -> list[str]:
    from llama_wizard.distributions import store

    return _starting(store.names(), incomplete)


def models(incomplete: str) -> list[str]:
    """Not the aliases, since bash ends a word at their colon."""
    from llama_wizard.model_names import catalogue

    spellings = [entry.name for entry in catalogue()] + [entry.id for entry in catalogue() if incomplete]
    return _starting(spellings, incomplete)


def targets(incomplete: str) -> list[str]:
    return names(incomplete) + models(incomplete)


def hardware(incomplete: str) -> list[str]:
    from llama_wizard.providers.reference.planner.machines import card_names

    return _starting(card_names(), incomplete)


def for_field(key: str) -> Complete:
    def words(incomplete: str) -> list[str]:
        return _starting(WORDS.get(key, ()), incomplete)

    return models if key in ("model", "draft_model") else words
