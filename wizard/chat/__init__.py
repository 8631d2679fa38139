"""Streams answers to the terminal: one for a prompt, or many in a conversation.

A single answer needs only `answers`, so the rest is imported when a conversation starts.
"""

from contextlib import closing
from typing import TYPE_CHECKING

from llama_wizard.generation import Sampling
from llama_wizard.providers.protocol import Provider

if TYPE_CHECKING:
    from llama_wizard.distributions.config import Distribution


def chat_with(
    distribution: "Distribution", sampling: Sampling | None = None, system: str | None = None, think: bool | None = None
) -> None:
    """Loads its model or uses its running server, and chats until the user leaves."""
    from llama_wizard.wizard.chat.loop import read_and_answer
    from llama_wizard.wizard.chat.model import ChatModel

    with closing(ChatModel.of(distribution)) as model:
        read_and_answer(model, sampling or Sampling(), system, think)


def converse(provider: Provider, sampling: Sampling, system: str | None) -> None:
    """As `chat_with`, for a model that the caller holds. It stays loaded if the user switches to another."""
    from llama_wizard.wizard.chat.loop import read_and_answer
    from llama_wizard.wizard.chat.model import ChatModel

    with closing(ChatModel.lent(provider)) as model:
        read_and_answer(model, sampling, system, None)
