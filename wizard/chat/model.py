"""The model that a chat talks to, which `/model` replaces."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Self

from llama_wizard.distributions import proofs
from llama_wizard.distributions.config import Distribution
from llama_wizard.providers.embeddings import wrong_task
from llama_wizard.providers.protocol import Provider
from llama_wizard.wizard import output
from llama_wizard.wizard.actions.choosing import target_to_run
from llama_wizard.wizard.actions.running import ready_to_chat

Load = Callable[[], AbstractContextManager[Provider]]


@contextmanager
def answering(distribution: Distribution) -> Iterator[Provider]:
    """Refuses a model that generates no text."""
    with ready_to_chat(distribution) as provider:
        proofs.note_that_it_runs(distribution)
        if provider.info.task:
            raise wrong_task(provider.info, "chat")
        yield provider


class ChatModel:
    """Holds one model at a time, since two may not fit."""

    def __init__(self, load: Load, first: Distribution | None = None) -> None:
        self._first = first
        self._held = ExitStack()
        self._provider: Provider | None = None
        self._take(load)

    @classmethod
    def of(cls, distribution: Distribution) -> Self:
        return cls(partial(answering, distribution), distribution)

    @classmethod
    def lent(cls, provider: Provider) -> Self:
        return cls(lambda: nullcontext(provider))

    def _take(self, load: Load) -> Provider:
        self._provider = provider = self._held.enter_context(load())
        self._load = load
        self.info = provider.info
        return provider

    def provider(self) -> Provider:
        """After a switch that failed, this loads the previous model again."""
        if self._provider:
            return self._provider
        output.say(f"Loading {self.info.model} again...", "dim")
        return self._take(self._load)

    def switch(self, target: str) -> None:
        distribution, first = target_to_run(target, {}), self._first
        if first and (first.name, first.provider.model) == (distribution.name, distribution.provider.model):
            distribution = first  # with the flags that the chat was started with
        self.close()
        gc.collect()  # an engine holds its weights in reference cycles
        self._take(partial(answering, distribution))

    def close(self) -> None:
        self._provider = None
        self._held.close()
