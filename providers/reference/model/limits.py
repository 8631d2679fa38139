"""How much the engine may ask of a model at once."""

from dataclasses import dataclass

from llama_wizard.memory import cache_blocks

MAX_DRAFT_TOKENS = 11  # with the token before them, one tile of the widest kernel


@dataclass(frozen=True)
class Limits:
    max_seq_len: int
    max_batch_size: int
    prefill_tokens: int = 256
    prefill_tokens_beside_decoding: int = 48  # bounds how long a new prompt pauses other streams

    @property
    def blocks(self) -> int:
        return cache_blocks(self.max_seq_len, self.max_batch_size)

    @property
    def max_step_tokens(self) -> int:
        return self.prefill_tokens + self.max_batch_size * (1 + MAX_DRAFT_TOKENS)
