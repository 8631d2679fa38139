"""What the routes share: the provider, and the names that its model answers to."""

import re
from contextlib import suppress

from starlette.concurrency import run_in_threadpool

from llama_wizard.errors import BadInputError
from llama_wizard.model_names import resolve_model
from llama_wizard.providers.protocol import Provider
from llama_wizard.server.config import ServerConfig
from llama_wizard.server.dispatch import Dispatcher
from llama_wizard.server.failures import ApiError

_ALIAS = re.compile(r"\w[\w.: -]{0,99}(/\w[\w.-]{0,99})?")  # a client's text is never resolved as any other path


class Service:
    def __init__(self, provider: Provider, name: str, config: ServerConfig) -> None:
        self.provider, self.name = provider, name
        self.dispatcher = Dispatcher(provider, config.max_queue)

    def served_name(self, asked: str | None) -> str:
        model = self.provider.info.model
        with suppress(BadInputError):
            if not asked or asked in (self.name, model) or (_ALIAS.fullmatch(asked) and resolve_model(asked) == model):
                return asked or model
        raise ApiError(404, f"This server runs {model!r}, not {asked!r}.", "model", "model_not_found")

    async def fault(self) -> str | None:
        """Not on asyncio's few threads, where long prompts could make a health check wait."""
        return await run_in_threadpool(self.provider.fault)
