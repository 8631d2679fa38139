"""What the routes share: the provider, and the names that its model answers to."""

import re

from llama_wizard.errors import BadInputError
from llama_wizard.model_names import resolve_model, shown_name, split_tag
from llama_wizard.providers.protocol import Provider, Tokenizing
from llama_wizard.server import threads
from llama_wizard.server.config import ServerConfig
from llama_wizard.server.dispatch import Dispatcher
from llama_wizard.server.failures import ApiError

# Only a short name or a Hub id is looked up, so that a client can't probe this machine's paths.
_ALIAS = re.compile(r"\w[\w.: -]{0,99}(/\w[\w.-]{0,99}(:\w[\w.-]{0,199})?)?")


def is_name_of(asked: str, name: str, model: str) -> bool:
    """Whether a client means the distribution `name`, which runs `model`."""
    bare = asked.removesuffix(":latest")  # Ollama's clients add it
    if {asked, bare} & {name, model, split_tag(model)[0] if "/" in model else model}:
        return True
    if (shown := shown_name(model)) != model:  # it is Ollama's or LM Studio's, whose clients write no prefix
        return bool({asked.lower(), f"{asked}:latest".lower()} & {shown.lower(), shown.lower().partition(":")[2]})
    try:
        return bool(_ALIAS.fullmatch(bare.removeprefix("hf.co/"))) and resolve_model(bare) == model
    except BadInputError:
        return False


class Service:
    """The one model that a server runs, with its queue."""

    def __init__(self, provider: Provider, name: str, config: ServerConfig) -> None:
        self.provider = provider
        self.name = name
        self.dispatcher = Dispatcher(provider, config.max_queue)

    def served_name(self, asked: str | None) -> str:
        """The model's name for the reply, which is the one that the client used. Another model's name is a 404."""
        model = self.provider.info.model
        if not asked or is_name_of(asked, self.name, model):
            return asked or model
        raise ApiError(404, f"This server runs {model!r}, not {asked!r}.", "model", "model_not_found")

    def tokenizer(self, asked: str | None) -> Tokenizing:
        self.served_name(asked)
        if not isinstance(self.provider, Tokenizing):
            raise ApiError(404, "This server's provider has no tokenizer. Ask the server that runs the model.")
        return self.provider

    async def fault(self) -> str | None:
        return await threads.run_on(threads.HEALTH, self.provider.fault)
