"""Llama 3's tokenizer.model: ranks of byte strings. Its split pattern and special tokens are not in the file."""

import re

from tokenizers import Tokenizer, models

from llama_wizard.bpe import LLAMA3_WORDS, merges_for
from llama_wizard.providers.reference.text.vocabularies.byte_level import byte_level_tokenizer, spelling_of, start_with

BEGIN = "<|begin_of_text|>"
END_OF_TURN = "<|eot_id|>"
ENDS = ("<|end_of_text|>", "<|eom_id|>", END_OF_TURN)

_NAMED = {
    0: BEGIN,
    1: ENDS[0],
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: ENDS[1],
    9: END_OF_TURN,
    10: "<|python_tag|>",
}
_SPECIAL_COUNT = 256


def is_tiktoken(data: bytes) -> bool:
    return bool(re.match(rb"[A-Za-z0-9+/=]+ \d+\s", data))


def special_ids(data: bytes) -> dict[str, int]:
    """The special tokens are numbered after the last rank."""
    first, reserved = len(data.split()) // 2, iter(range(_SPECIAL_COUNT))
    names = (_NAMED.get(index) or f"<|reserved_special_token_{next(reserved)}|>" for index in range(_SPECIAL_COUNT))
    return {name: first + index for index, name in enumerate(names)}


def read_tiktoken(data: bytes) -> Tokenizer:
    fields = data.split()
    ranks = dict(zip(map(spelling_of, fields[::2]), map(int, fields[1::2]), strict=True))
    if sorted(ranks.values()) != list(range(len(fields) // 2)):
        raise ValueError("its ranks have gaps or repeats")
    special = special_ids(data)
    model = models.BPE(ranks, merges_for(sorted(ranks, key=ranks.__getitem__)), ignore_merges=True)
    tokenizer = byte_level_tokenizer(model, LLAMA3_WORDS)
    tokenizer.add_special_tokens(list(special))
    start_with(tokenizer, BEGIN)
    return tokenizer
