"""The JSON files that Meta's and Mistral's own layouts lack, as their vocabulary files imply them."""

from typing import Any

from llama_wizard.providers.reference.text.vocabularies import tekken, tiktoken_model
from llama_wizard.providers.reference.text.vocabularies.sentencepiece_model import begin_and_end
from llama_wizard.text_files import GENERATION_CONFIG, TOKENIZER_CONFIG, bundled_template


def _tokenizer_config(begin: str, end: str, template: str) -> dict[str, Any]:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": begin,
        "eos_token": end,
        "chat_template": template,
    }


def implied_by_meta(tokenizer_model: bytes) -> dict[str, dict[str, Any]]:
    generation: dict[str, Any] = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}  # as in Meta's own code
    if tiktoken_model.is_tiktoken(tokenizer_model):
        ids = tiktoken_model.special_ids(tokenizer_model)
        generation["bos_token_id"] = ids[tiktoken_model.BEGIN]
        generation["eos_token_id"] = [ids[name] for name in tiktoken_model.ENDS]
        config = _tokenizer_config(tiktoken_model.BEGIN, tiktoken_model.END_OF_TURN, bundled_template("llama3"))
    else:
        config = _tokenizer_config(*begin_and_end(tokenizer_model), bundled_template("llama2"))
    return {GENERATION_CONFIG: generation, TOKENIZER_CONFIG: config}


def implied_by_tekken(data: bytes) -> dict[str, dict[str, Any]]:
    template = f"{{%- set version = {tekken.version_of(data)} %}}\n{bundled_template('mistral')}"
    return {TOKENIZER_CONFIG: _tokenizer_config(tekken.BEGIN, tekken.END, template)}
