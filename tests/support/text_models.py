"""Folders that hold only a model's text files, and a way to answer a request on one by script."""

import json
from importlib import resources
from types import SimpleNamespace

import numpy as np
import sentencepiece
from tokenizers import Tokenizer

from llama_wizard.providers.reference.text.answer import Answer
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.server.order import join_chunks
from support.models import save_byte_tokenizer
from support.prompts import reader_of

PROSE = resources.files("llama_wizard.templates").joinpath("prose.txt").read_text()
LLAMA_2 = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}


def train_sentencepiece(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.replace(". ", ".\n").splitlines()),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=600,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def text_model(folder, template=None, special=(), added=()):
    """A token for each byte, <s> and </s>, then these."""
    folder.mkdir(exist_ok=True)
    save_byte_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return ModelText(folder)


def answer_with(text, request, script, chance=None):
    """The answer of a model that wants to write `script`. Where a grammar forbids that, it picks by `chance`."""
    prompt = reader_of(text, 2**15).read(request)
    answer, grammar = Answer(text, prompt), prompt.rules.grammar
    wanted = text.encode(script, add_special_tokens=False)
    endings = text.end_tokens | set(prompt.sampling.stop_token_ids)
    chunks = []
    while not chunks or not chunks[-1].finish_reason:
        token = wanted.pop(0) if wanted else 1
        if grammar and not (allowed := grammar.allowed())[token]:
            assert chance, f"The grammar forbids {text.decode([token, *wanted], text.added_tokens)!r}"
            options = np.flatnonzero(allowed)
            token = int(options[-1] if chance.random() < 0.3 else chance.choice(options))
        if grammar and token not in endings:
            grammar.accept(token)
        reason = "stop" if token in endings else "length" if len(chunks) == 1500 else None
        output = {"prompt_scores": [], "scores": [], "runners_up": [], "sequence": SimpleNamespace(reused=0)}
        chunks.append(answer.advance(SimpleNamespace(tokens=[token], finish_reason=reason, **output)))
    return join_chunks(chunks)


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
