"""Two ways to guess a sequence's next tokens: from its own text, and with a smaller model."""

import time

from llama_wizard.providers.reference.engine.blocks import BlockPool, Lease
from llama_wizard.providers.reference.engine.scheduler import Sequence
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.forward import Runnable
from llama_wizard.providers.reference.model.limits import Limits

MATCH_LENGTHS = (8, 4, 3, 2)
_READ_WHILE_GUESSING = 2  # the last guess, and the token chosen after it


class PromptLookup:
    """Finds where a sequence's last few tokens stood before, and guesses that it goes on as there."""

    def __init__(self) -> None:
        self._following: dict[tuple[int, ...], int] = {}  # the position after an n-gram's latest use
        self._indexed = 0

    def guess(self, tokens: list[int], count: int) -> tuple[int, list[int]]:
        """The length of the match, or 0, and `count` guesses."""
        for position in range(self._indexed, len(tokens)):
            for length in MATCH_LENGTHS:
                if length <= position:
                    self._following[tuple(tokens[position - length : position])] = position
        self._indexed = len(tokens)
        for length in MATCH_LENGTHS:
            if length <= len(tokens) and (start := self._following.get(tuple(tokens[-length:]))):
                # A match near the end means that the text is looping.
                return length, (tokens[start : start + count] * count)[:count]
        return 0, []


class DraftModel:
    """A small model with its own KV cache, which catches up with a sequence only when asked."""

    def __init__(self, loaded: Runnable, limits: Limits, target: Runnable) -> None:
        self.relative_size = loaded.weights_bytes / target.weights_bytes
        self._loaded, self._limits, self._vocab_size = loaded, limits, target.spec.vocab_size
        self._pool = BlockPool(limits.blocks)
        self._leases: dict[Sequence, Lease] = {}
        self._guessed: dict[Sequence, list[int]] = {}  # guesses whose keys and values are in the cache

    def can_follow(self, sequence: Sequence) -> bool:
        start = self._leases[sequence].computed if sequence in self._leases else 0
        return max(sequence.tokens[start:]) < self._loaded.spec.vocab_size

    def backlog(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self._lease(sequence).computed

    def forget(self, sequence: Sequence) -> None:
        self._guessed.pop(sequence, None)
        if lease := self._leases.pop(sequence, None):
            self._pool.release(lease)

    def _lease(self, sequence: Sequence) -> Lease:
        if sequence not in self._leases:
            self._leases[sequence] = self._pool.lease(sequence.tokens[:-1])
            for source, target in self._pool.take_copies():
                self._loaded.cache.copy_block(source, target)
        lease = self._leases[sequence]
        computed = lease.computed
        for guess in self._guessed.pop(sequence, []):
            if computed == len(sequence.tokens) - 1 or sequence.tokens[computed] != guess:
                break
            computed += 1
        self._pool.commit(lease, sequence.tokens, computed)
        return lease

    def _span(self, lease: Lease, tokens: list[int], start: int, outputs: int) -> Span:
        self._pool.reserve(lease, start + len(tokens))
        return Span(tokens, start, lease.blocks, outputs)

    def catch_up(self, sequences: list[Sequence]) -> bool:
        """Reads at most one chunk of prompt, so that no stream pauses for long. True once it can guess."""
        budget = self._limits.prefill_tokens
        for sequence in sequences:
            lease = self._lease(sequence)
            if budget and (backlog := self.backlog(sequence)) > _READ_WHILE_GUESSING:
                tokens = sequence.tokens[lease.computed :][: min(backlog - 1, budget)]
                self._loaded.forward(Batch([self._span(lease, tokens, lease.computed, 0)]))
                self._pool.commit(lease, sequence.tokens, lease.computed + len(tokens))
                budget -= len(tokens)
        return all(self.backlog(sequence) <= _READ_WHILE_GUESSING for sequence in sequences)

    def guess(self, sequences: list[Sequence], count: int) -> tuple[list[list[int]], float]:
        """After `catch_up`: each sequence's greedy continuation, and the seconds that a drafting step took."""
        leases = [self._lease(sequence) for sequence in sequences]
        started = time.perf_counter()
        guesses: list[list[int]] = [[] for _ in sequences]
        for depth in range(count):
            spans = []
            for sequence, lease, guessed in zip(sequences, leases, guesses, strict=True):
                tokens = guessed[-1:] or sequence.tokens[lease.computed :]
                spans.append(self._span(lease, tokens, len(sequence.tokens) + depth - len(tokens), 1))
            for guessed, row in zip(guesses, self._loaded.forward(Batch(spans)), strict=True):
                guessed.append(int(row[: self._vocab_size].argmax()))
        for sequence, lease, guessed in zip(sequences, leases, guesses, strict=True):
            self._pool.commit(lease, sequence.tokens, len(sequence.tokens))
            self._guessed[sequence] = guessed[:-1]
        return guesses, (time.perf_counter() - started) / count
