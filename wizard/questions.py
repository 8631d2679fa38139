"""The wizard's questions, as data. Their help lines come from the configs' own fields."""

from llama_wizard.distributions.answers import location_of
from llama_wizard.distributions.config import Distribution

# What is asked in turn. Every other field is in the review's advanced list.
_MAIN = {
    "reference": ("model", "quantization", "torch_seed", "max_seq_len", "max_batch_size"),
    "remote": ("base_url", "model", "provider_api_key"),
}
GENERAL = ("name", "environment", "provider")
_PROVIDER_HELP = "What runs it: reference is the bundled engine, and remote is another server."


def main_questions(distribution: Distribution) -> tuple[str, ...]:
    return _MAIN.get(distribution.provider.type, ("model",))


def help_line(key: str, distribution: Distribution) -> str:
    if key == "provider":
        return _PROVIDER_HELP
    *section, field = location_of(key)
    config = getattr(distribution, section[0]) if section else distribution
    return str(type(config).model_fields[field].description or "")
