"""Streams answers to the terminal: one for a prompt, or many in a conversation."""

from llama_wizard.wizard.chat.answers import opening, stream_answer
from llama_wizard.wizard.chat.loop import converse

__all__ = ["converse", "opening", "stream_answer"]
