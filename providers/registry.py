"""The providers by name. Each is imported only when it is used."""

import logging
import pkgutil
from dataclasses import dataclass
from typing import cast

from llama_wizard.providers.protocol import Provider, ProviderConfig, Reporter

DEFAULT_PROVIDER = "reference"


@dataclass(frozen=True)
class ProviderEntry:
    config: str  # a ProviderConfig class; must be light to import
    factory: str  # called with that config and a Reporter
    # What its environment needs. A dependency of llama-wizard that any provider lists is left out for the others.
    requirements: tuple[str, ...] = ()
    model_fields: tuple[str, ...] = ()  # the fields that name files on this machine, to mount or to bundle


PROVIDERS = {
    "reference": ProviderEntry(
        config="llama_wizard.providers.reference.config:ReferenceConfig",
        factory="llama_wizard.providers.reference.provider:ReferenceProvider",
        requirements=("torch", "transformers", "tokenizers", "numpy", "llguidance"),
        model_fields=("model", "draft_model", "adapter"),
    ),
    "remote": ProviderEntry(
        config="llama_wizard.providers.remote.config:RemoteConfig",
        factory="llama_wizard.providers.remote.provider:RemoteProvider",
    ),
}


class LoggingReporter:
    def warn(self, message: str) -> None:
        logging.getLogger("llama_wizard").warning(message)

    def progress(self, task: str, done: int, total: int | None) -> None:
        pass


def config_types() -> dict[str, type[ProviderConfig]]:
    return {name: pkgutil.resolve_name(entry.config) for name, entry in PROVIDERS.items()}


def start_provider(config: ProviderConfig, reporter: Reporter | None = None) -> Provider:
    """Downloads what is missing and loads the model."""
    factory = pkgutil.resolve_name(PROVIDERS[config.type].factory)
    return cast(Provider, factory(config, reporter or LoggingReporter()))
