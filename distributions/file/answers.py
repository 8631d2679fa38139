"""A distribution as flat answers, one for each flag or question."""

from collections.abc import Mapping

from llama_wizard.distributions.config import Distribution, name_for
from llama_wizard.providers.coercion import ConfigError, Fault, coerce, keyword
from llama_wizard.providers.registry import DEFAULT_PROVIDER, config_types
from llama_wizard.server.config import ServerConfig

Answers = Mapping[str, object]


def location_of(key: str) -> tuple[str, ...]:
    """Where an answer belongs in a file."""
    if key in ("name", "environment", "defaults"):
        return (key,)
    if key in ServerConfig.model_fields:
        return ("server", key)
    return ("provider", "type" if key == "provider" else key.removeprefix("provider_"))


def provider_key(field: str) -> str:
    """The key of the answer for a provider's field. It has a prefix if another section has a field of that name."""
    return field if location_of(field) == ("provider", field) else f"provider_{field}"


def required_keys(provider: str) -> list[str]:
    fields = config_types()[provider].model_fields
    return [provider_key(name) for name, field in fields.items() if field.is_required()]


def to_answers(distribution: Distribution) -> dict[str, object]:
    provider = distribution.provider.model_dump(mode="json")
    return {
        "name": distribution.name,
        "environment": distribution.environment.model_dump(mode="json"),
        "provider": provider.pop("type"),
        **{provider_key(field): value for field, value in provider.items()},
        **distribution.server.model_dump(mode="json"),
        **({"defaults": distribution.defaults.model_dump(mode="json")} if distribution.defaults else {}),
    }


def _flat(fault: Fault) -> Fault:
    section, *inner = fault.location
    if section == "provider" and inner:
        inner[0] = provider_key(inner[0])
    return Fault(tuple(inner), fault.message) if section in ("provider", "server") else fault


def from_answers(answers: Answers) -> Distribution:
    """Without an answer for its name, the distribution is named after its model."""
    sections: dict[str, dict[str, object]] = {"provider": {}, "server": {}}
    data: dict[str, object] = {"name": "unnamed", **sections}
    for key, value in answers.items():
        *section, field = location_of(key)
        (sections[section[0]] if section else data)[field] = value
    try:
        distribution = coerce(Distribution, data)
    except ConfigError as error:
        raise ConfigError([_flat(fault) for fault in error.faults]) from None
    if "name" in answers:
        return distribution
    return distribution.model_copy(update={"name": name_for(distribution.provider.model)})


def default_answers(distribution: Distribution) -> dict[str, object]:
    """The default of each answer, given the distribution's required ones."""
    answers = to_answers(distribution)
    given = ("provider", *required_keys(distribution.provider.type))
    return to_answers(from_answers({key: answers[key] for key in given}))


def merged(before: Answers, changes: Answers) -> dict[str, object]:
    """Naming the same environment keeps its settings. Another provider keeps only the settings that it has too."""
    answers = {**before, **changes}
    environment = before.get("environment")
    if isinstance(environment, Mapping) and keyword(answers["environment"]) == environment.get("type"):
        answers["environment"] = environment
    if provider := config_types().get(keyword(answers.get("provider") or DEFAULT_PROVIDER)):
        for key in before.keys() - changes.keys():
            *section, field = location_of(key)
            if section == ["provider"] and field not in provider.model_fields:
                del answers[key]
    return answers


def with_answers(distribution: Distribution, answers: Answers) -> Distribution:
    combined = merged(to_answers(distribution), answers)
    changed = from_answers(combined)
    # The old model's revision would mean nothing for the new model.
    if changed.provider.model != distribution.provider.model and "revision" in combined.keys() - answers.keys():
        return from_answers({**combined, "revision": None})
    return changed
