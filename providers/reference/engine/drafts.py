"""Two sources of draft tokens: a sequence's own text, and a smaller model."""

import time

from llama_wizard.providers.reference.engine.prefix_cache import Lease, PrefixCache
from llama_wizard.providers.reference.engine.sequence import Sequence
from llama_wizard.providers.reference.model.batch import Batch, Span, shared_length
from llama_wizard.providers.reference.model.forward import Logits, Runnable
from llama_wizard.providers.reference.model.limits import MAX_DRAFT_TOKENS, Limits

MATCH_LENGTHS = (8, 4, 3, 2)
_READ_WHILE_DRAFTING = 2  # the last draft token, and the token chosen after it


class PromptLookup:
    """Finds where a sequence's last few tokens stood before, and drafts what followed them there."""

    def __init__(self) -> None:
        self._following: dict[tuple[int, ...], int] = {}  # the position after an n-gram's latest use
        self._indexed = 0

    def draft(self, tokens: list[int], count: int) -> tuple[int, list[int]]:
        """The length of the match, or 0, and `count` draft tokens."""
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
    """A small model with a cache of its own, which catches up with a sequence only when asked."""

    def __init__(self, loaded: Runnable, limits: Limits, target: Runnable) -> None:
        self.relative_size = loaded.weights_bytes / target.weights_bytes
        self._loaded = loaded
        self._limits = limits
        self._vocab_size = target.spec.vocab_size
        self._cache = PrefixCache(limits, loaded.state)
        self._leases: dict[Sequence, Lease] = {}
        self._unsettled: dict[Sequence, list[int]] = {}  # draft tokens that are in the cache, and may be wrong

    def follow(self, sequence: Sequence) -> bool:
        """Starts or goes on following a sequence. False if it has a token that this model lacks, or can't fit."""
        self._settle()
        lease = self._leases.get(sequence)
        if max(sequence.tokens[lease.computed if lease else 0 :]) >= self._loaded.spec.vocab_size:
            return False
        if not lease:
            if not self._has_room({**self._leases, sequence: Lease()}):
                return False
            self._leases[sequence] = self._cache.lease(sequence.tokens[:-1], sequence.history_length)
        return True

    def forget(self, sequence: Sequence) -> None:
        self._unsettled.pop(sequence, None)
        if lease := self._leases.pop(sequence, None):
            self._cache.release(lease)

    def backlog(self, sequence: Sequence) -> int:
        """How many tokens of a followed sequence it has not read."""
        return len(sequence.tokens) - self._leases[sequence].computed

    def deepest(self, sequences: int) -> int:
        """The longest draft that it can make for each of so many sequences. The last token needs no slot."""
        return 1 + self._cache.draft_room // sequences

    def _has_room(self, leases: dict[Sequence, Lease]) -> bool:
        return self._cache.has_room(
            (lease, min(len(sequence.tokens) + MAX_DRAFT_TOKENS, sequence.max_length))
            for sequence, lease in leases.items()
        )

    def _settle(self) -> None:
        """Keeps the state of the draft tokens that were accepted, and drops the rest."""
        for sequence, draft in self._unsettled.items():
            lease = self._leases[sequence]
            accepted = shared_length(draft, sequence.tokens[lease.computed : -1])
            self._cache.commit(lease, sequence.tokens, lease.computed + accepted)
        self._unsettled = {}

    def _forward(self, spans: list[Span]) -> Logits:
        self._cache.run_copies(self._loaded.cache)
        return self._loaded.forward(Batch(spans))

    def catch_up(self, sequences: list[Sequence]) -> bool:
        """Reads at most one chunk of followed sequences, so that no stream pauses for long. True once it can draft."""
        if not self._has_room(self._leases):
            self.forget(next(reversed(self._leases)))
            return False
        budget = self._limits.prefill_tokens
        for sequence in sequences:
            lease = self._leases[sequence]
            if budget and (backlog := self.backlog(sequence)) > _READ_WHILE_DRAFTING:
                start, count = lease.computed, min(backlog - 1, budget)
                self._forward([self._cache.span(lease, sequence.tokens[start : start + count], start, 0)])
                self._cache.commit(lease, sequence.tokens, start + count)
                budget -= count
        return all(self.backlog(sequence) <= _READ_WHILE_DRAFTING for sequence in sequences)

    def draft(self, sequences: list[Sequence], count: int) -> tuple[list[list[int]], float]:
        """After `catch_up`: each sequence's greedy continuation, and the seconds that a drafting step took."""
        started = time.perf_counter()
        leases = {sequence: self._leases[sequence] for sequence in sequences}
        spans = [self._cache.span(own, each.tokens[own.computed :], own.computed, 1) for each, own in leases.items()]
        drafts = [[token] for token in self._greedy(spans)]
        for sequence, lease in leases.items():
            self._cache.commit(lease, sequence.tokens, len(sequence.tokens))
        for depth in range(min(count, self.deepest(len(sequences))) - 1):
            spans = [
                self._cache.span(lease, draft[-1:], lease.computed + depth, 1, drafts=1)
                for lease, draft in zip(leases.values(), drafts, strict=True)
            ]
            for draft, token in zip(drafts, self._greedy(spans), strict=True):
                draft.append(token)
        self._unsettled = {sequence: draft[:-1] for sequence, draft in zip(sequences, drafts, strict=True)}
        return drafts, (time.perf_counter() - started) / len(drafts[0])

    def _greedy(self, spans: list[Span]) -> list[int]:
        return [int(row[: self._vocab_size].argmax()) for row in self._forward(spans)]
