"""The JSON files that a model in Meta's layout lacks, as its tokenizer.model implies them."""

from importlib import resources
from typing import Any

from llama_wizard.providers.reference.text.vocabularies import tiktoken_model
from llama_wizard.providers.reference.text.vocabularies.sentencepiece_model import begin_and_end


def implied_files(tokenizer_model: bytes) -> dict[str, dict[str, Any]]:
    generation: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}  # as in Meta's own code
    if tiktoken_model.is_tiktoken(tokenizer_model):
        ids = tiktoken_model.special_ids(tokenizer_model)
        template, begin, end = "llama3", tiktoken_model.BEGIN, tiktoken_model.END_OF_TURN
        generation |= {"bos_token_id": ids[begin], "eos_token_id": [ids[name] for name in tiktoken_model.ENDS]}
    else:
        template, (begin, end) = "llama2", begin_and_end(tokenizer_model)
    source = resources.files("llama_wizard.templates").joinpath(f"chat/{template}.jinja").read_text("utf-8")
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": begin, "eos_token": end}
    return {"generation_config.json": generation, "tokenizer_config.json": tokenizer | {"chat_template": source}}
