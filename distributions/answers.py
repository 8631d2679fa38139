"""A distribution as flat answers, one for each flag or question."""

from collections.abc import Mapping

from llama_wizard.distributions.config import Distribution, name_for
from llama_wizard.providers.coercion import ConfigError, Fault, coerce
from llama_wizard.server.config import ServerConfig

Answers = Mapping[str, object]


def to_answers(distribution: Distribution) -> dict[str, object]:
    provider = distribution.provider.model_dump(mode="json")
    return {
        "name": distribution.name,
        "environment": distribution.environment.model_dump(mode="json"),
        "provider": provider.pop("type"),
        **provider,
        **distribution.server.model_dump(mode="json"),
    }


def from_answers(answers: Answers) -> Distribution:
    """The name follows the model unless it is given."""
    provider = dict(answers)
    data = {
        "name": provider.pop("name", "unnamed"),
        "environment": provider.pop("environment", None),
        "server": {key: provider.pop(key) for key in ServerConfig.model_fields if key in provider},
    }
    provider["type"] = provider.pop("provider", None)
    try:
        distribution = coerce(Distribution, {**data, "provider": provider})
    except ConfigError as error:
        flat = [
            Fault(f.location[1:] if f.location[0] in ("provider", "server") else f.location, f.message)
            for f in error.faults
        ]
        raise ConfigError(flat) from None
    if "name" in answers:
        return distribution
    return distribution.model_copy(update={"name": name_for(distribution.provider.model)})


def with_answers(distribution: Distribution, answers: Answers) -> Distribution:
    merged = {**to_answers(distribution), **answers}
    # A revision belongs to its model.
    if "model" in answers and "revision" not in answers:
        changed = from_answers({"model": answers["model"]}).provider.model != distribution.provider.model
        if changed:
            merged.pop("revision", None)
    return from_answers(merged)
