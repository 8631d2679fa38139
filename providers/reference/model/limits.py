"""How much the engine may ask of a model at once."""

from dataclasses import dataclass

from llama_wizard.memory import BLOCK_TOKENS, cache_blocks, ceil_div
from llama_wizard.state import Capacity, StateSpec

MAX_DRAFT_TOKENS = 11  # with the token before them, one tile of the widest kernel
MAX_SCORED_TOKENS = 256  # prompt tokens whose log-probabilities one step gives: each needs a whole row of logits


@dataclass(frozen=True)
class Limits:
    """The sizes that the scheduler keeps to, and that buffers are allocated for."""

    max_seq_len: int
    max_batch_size: int
    prefill_tokens: int = 256
    prefill_tokens_beside_decoding: int = 48  # bounds how long a new prompt pauses other streams
    kv_cache_tokens: int | None = None  # the pool that requests share; None gives every place a whole context

    @property
    def blocks(self) -> int:
        """The pool's size. It always holds one sequence of full length, or that sequence could never finish."""
        if self.kv_cache_tokens is None:
            return self.max_table_entries
        return ceil_div(max(self.kv_cache_tokens, self.max_seq_len), BLOCK_TOKENS)

    @property
    def max_table_entries(self) -> int:
        """The total length of a batch's block tables. Sequences share blocks, so it can exceed `blocks`."""
        return cache_blocks(self.max_seq_len, self.max_batch_size)

    @property
    def max_step_tokens(self) -> int:
        return self.prefill_tokens + self.max_batch_size * (1 + MAX_DRAFT_TOKENS)

    @property
    def max_output_rows(self) -> int:
        """The most rows of logits that the engine asks for in one step."""
        return min(self.prefill_tokens, MAX_SCORED_TOKENS) + self.max_batch_size * (1 + MAX_DRAFT_TOKENS)

    def capacity(self, state: StateSpec) -> Capacity:
        """What to allocate for a model that keeps these kinds of state."""
        return state.capacity(self.blocks, self.max_batch_size, self.prefill_tokens)
