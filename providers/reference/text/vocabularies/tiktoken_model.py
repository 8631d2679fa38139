"""Llama 3's tokenizer.model: ranks of byte strings. Its split pattern and special tokens are not in the file."""

import base64
import re

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from llama_wizard.providers.reference.text.vocabularies.merges import merges_for

BEGIN = "<|begin_of_text|>"
END_OF_TURN = "<|eot_id|>"
ENDS = ("<|end_of_text|>", "<|eom_id|>", END_OF_TURN)
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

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
    """They follow the ranks."""
    first, reserved = len(data.split()) // 2, iter(range(_SPECIAL_COUNT))
    names = (_NAMED.get(index) or f"<|reserved_special_token_{next(reserved)}|>" for index in range(_SPECIAL_COUNT))
    return {name: first + index for index, name in enumerate(names)}


def _byte_symbols() -> dict[int, int]:
    """The tokenizers library spells a byte as itself if that is visible, and else as the next letter past 255."""
    hidden = [*range(33), *range(127, 161), 173]
    return {byte: 256 + index for index, byte in enumerate(hidden)}


def read_tiktoken(data: bytes) -> Tokenizer:
    symbols, fields = _byte_symbols(), data.split()
    spelled = (base64.b64decode(token, validate=True).decode("latin-1").translate(symbols) for token in fields[::2])
    ranks = dict(zip(spelled, map(int, fields[1::2]), strict=True))
    if sorted(ranks.values()) != list(range(len(fields) // 2)):
        raise ValueError("its ranks have gaps or repeats")
    special = special_ids(data)
    tokenizer = Tokenizer(models.BPE(ranks, merges_for(sorted(ranks, key=ranks.__getitem__)), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.post_processor = processors.TemplateProcessing(f"{BEGIN} $A", special_tokens=[(BEGIN, special[BEGIN])])
    return tokenizer
