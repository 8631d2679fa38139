"""The providers by name. Each is imported only when it is used."""

import logging
from collections.abc import Mapping
from typing import cast

from llama_wizard.providers.plugins import ByProvider, load_config_type, load_entry, load_factory
from llama_wizard.providers.protocol import Provider, ProviderConfig, Reporter

DEFAULT_PROVIDER = "reference"
PROVIDERS = ByProvider(load_entry)


class LoggingReporter:
    def warn(self, message: str) -> None:
        logging.getLogger("llama_wizard").warning(message)

    def progress(self, task: str, done: int, total: int | None) -> None:
        pass


def config_types() -> Mapping[str, type[ProviderConfig]]:
    return ByProvider(load_config_type)


def start_provider(config: ProviderConfig, reporter: Reporter | None = None) -> Provider:
    """Downloads what is missing and loads the model."""
    config.check_installed()
    return cast(Provider, load_factory(config.type)(config, reporter or LoggingReporter()))
