"""Streams answers to the terminal: one for a prompt, or many in a conversation."""

from llama_wizard.generation import Sampling
from llama_wizard.providers.protocol import Provider


def converse(provider: Provider, sampling: Sampling, system: str | None) -> None:
    """Chats until the user leaves. A single answer needs only `answers`, so the rest is imported here."""
    from llama_wizard.wizard.chat.loop import read_and_answer

    read_and_answer(provider, sampling, system)
