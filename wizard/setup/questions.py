"""The wizard's questions, as data. Their help lines come from the configs' own fields."""

from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import location_of, provider_key
from llama_wizard.providers.registry import PROVIDERS

GENERAL = ("name", "environment", "provider")
_PROVIDER_HELP = "What runs the model: {}."


def main_questions(distribution: Distribution) -> tuple[str, ...]:
    """What is asked in turn. Every other field is in the review's advanced list."""
    config = type(distribution.provider)
    fields = PROVIDERS[distribution.provider.type].questions or [name for name in config.model_fields if name != "type"]
    return tuple(map(provider_key, fields))


def help_line(key: str, distribution: Distribution) -> str:
    if key == "provider":
        return _PROVIDER_HELP.format(", ".join(PROVIDERS))
    *section, field = location_of(key)
    config = getattr(distribution, section[0]) if section else distribution
    return str(type(config).model_fields[field].description or "")
