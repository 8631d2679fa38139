"""What byte-level BPE vocabularies have in common."""

import base64

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

# The tokenizers library spells a visible byte as its own character, and the others as the characters from U+0100 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_CHARACTER_OF = {byte: byte for byte in range(256)} | {byte: 256 + index for index, byte in enumerate(_INVISIBLE)}
_BYTE_OF = {chr(character): byte for byte, character in _CHARACTER_OF.items()}


def spelling_of(encoded: str | bytes) -> str:
    """Of a token whose bytes are given in Base64."""
    return base64.b64decode(encoded, validate=True).decode("latin-1").translate(_CHARACTER_OF)


def bytes_of(spelling: str) -> bytes | None:
    """None if it is not a byte-level token's spelling."""
    return bytes(_BYTE_OF[letter] for letter in spelling) if set(spelling) <= _BYTE_OF.keys() else None


def byte_level_tokenizer(model: models.BPE, split_pattern: str | None, add_prefix_space: bool = False) -> Tokenizer:
    """With no pattern, text is split into words as GPT-2 does it."""
    tokenizer = Tokenizer(model)
    split = [pre_tokenizers.Split(Regex(split_pattern), "isolated")] if split_pattern else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=not split_pattern)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def start_with(tokenizer: Tokenizer, token: str) -> None:
    """Makes every text start with this token."""
    special = [(token, tokenizer.token_to_id(token))]
    tokenizer.post_processor = processors.TemplateProcessing([token, "$A"], special_tokens=special)
