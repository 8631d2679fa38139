"""Reads requests as the provider does, with no model behind them."""

from llama_wizard.generation import Request
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.prompts import PromptReader


def reader_of(text, context=8192):
    return PromptReader(text, Limits(context, 4), text.tokenizer.get_vocab_size())


def prompt_ids(folder, prompt, **options):
    """The tokens that the engine would be given."""
    return reader_of(ModelText(folder)).read(Request(prompt, **options)).tokens
