"""Turns a request's texts into tokens, within the model's limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llama_wizard.errors import ContextLengthError, OptionError
from llama_wizard.providers.embeddings import MODEL_LIMIT

# Tokenizing takes a hundred times a text's size in memory, so no more of one is read than could plausibly fit.
_CHARACTERS_PER_TOKEN = 32
_ASK_TO_CUT = 'Split it, or send "truncate": true to keep only its beginning.'


@dataclass(frozen=True)
class Tokens:
    """One input as the model reads it."""

    ids: Sequence[int]
    segments: Sequence[int] | None = None  # which text of a pair each token is from, for models that are told
    unpooled: int = 0  # the leading tokens that pooling leaves out


class InputReader:
    """Wraps a tokenizer of transformers, which only one thread may use at a time."""

    def __init__(self, tokenizer: Any, max_seq_len: int, vocab_size: int, lowercases: bool) -> None:
        self._tokenizer = tokenizer
        self._max_seq_len = max_seq_len
        self._vocab_size = vocab_size
        self._most_characters = _CHARACTERS_PER_TOKEN * max_seq_len
        tokenizer.truncation_side = "right"
        if lowercases:
            from tokenizers import normalizers

            backend = tokenizer.backend_tokenizer
            others = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])

    def _limit(self, cut_at: int | None) -> int:
        return self._max_seq_len if cut_at is None or cut_at == MODEL_LIMIT else min(cut_at, self._max_seq_len)

    def _too_long(self, label: str, size: str) -> ContextLengthError:
        limit = f"This model's maximum context length is {self._max_seq_len} tokens"
        return ContextLengthError(f"{limit}, and {label} has {size}.", _ASK_TO_CUT)

    def prompt_length(self, prompt: str) -> int:
        """With the special token that opens an input, but not the one that closes it."""
        ids = self._tokenizer(prompt, verbose=False)["input_ids"] if prompt else []
        return len(ids) - 1 if ids and ids[-1] in self._tokenizer.all_special_ids else len(ids)

    def read_ids(self, label: str, ids: Sequence[int], cut_at: int | None) -> Tokens:
        if cut_at is None and len(ids) > self._max_seq_len:
            raise self._too_long(label, f"{len(ids)} tokens")
        kept = ids[: self._limit(cut_at)]
        if not kept or min(kept) < 0 or max(kept) >= self._vocab_size:
            problem = f"{label} must hold token ids from 0 to {self._vocab_size - 1}."
            raise OptionError("input", problem, "Use this model's own tokenizer, or send text.")
        return Tokens(kept)

    def read_text(self, label: str, texts: Sequence[str], cut_at: int | None, unpooled: int = 0) -> Tokens:
        """`texts` is one text or a pair. Cutting a pair shortens its longer text first."""
        longest = max(map(len, texts))
        if cut_at is None and longest > self._most_characters:
            raise self._too_long(label, f"{longest} characters")
        limit = self._limit(cut_at)
        if limit <= (special := self._tokenizer.num_special_tokens_to_add(pair=len(texts) > 1)):
            raise OptionError("truncate_prompt_tokens", f"An input needs more than its {special} special tokens.")
        cutting = {} if cut_at is None else {"truncation": "longest_first", "max_length": limit}
        # As a batch of one, since a lone pair whose second text is empty would be read as no pair.
        batch = self._tokenizer(*([text[: self._most_characters]] for text in texts), verbose=False, **cutting)
        ids = batch["input_ids"][0]
        if len(ids) > limit:
            raise self._too_long(label, f"{len(ids)} tokens")
        if len(ids) <= unpooled:
            raise OptionError("input", f"{label} has no tokens to embed.", "Leave it out.")
        return Tokens(ids, batch["token_type_ids"][0] if "token_type_ids" in batch else None, unpooled)
