"""Decides which tokens each step computes. It holds no tensors."""

from collections import deque

from llama_wizard.errors import BadInputError
from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.engine.prefix_cache import Lease, PrefixCache
from llama_wizard.providers.reference.engine.sequence import Sequence
from llama_wizard.providers.reference.model.batch import Span
from llama_wizard.providers.reference.model.limits import MAX_SCORED_TOKENS, Limits
from llama_wizard.state import StateSpec

_LONG_PROMPT_STEPS = 4  # a prompt with more whole steps than this still to go lets short prompts be read beside it
_MOST_TO_SPECULATE = 32  # for more requests, a card would also stand idle while their drafts are looked up


def _beam_blocks(request: Sequence) -> int:
    """The most blocks that a beam search can hold, or 0 for any other request."""
    if request.beam_width == 1:
        return 0
    shared = request.prompt_length // BLOCK_TOKENS
    return shared + request.beam_width * (ceil_div(request.max_length, BLOCK_TOKENS) - shared)


class Scheduler:
    """Serves requests in the order that they came. Every sequence that is decoding advances in every step.

    When blocks run out, the youngest request is preempted: it returns to the head of the queue, and later
    recomputes whatever the cache has lost. Beam searches never are, so those that run must fit in the pool together.
    """

    def __init__(self, limits: Limits, state: StateSpec) -> None:
        self.limits = limits
        self.cache = PrefixCache(limits, state)
        self.pool = self.cache.pages
        self.waiting: deque[Sequence] = deque()
        self.admitted: dict[Sequence, list[Sequence]] = {}  # each request's sequences, the oldest request first
        self.preemptions = 0

    @property
    def running(self) -> list[Sequence]:
        # The copy lets other threads count them for metrics.
        return [sequence for sequences in list(self.admitted.values()) for sequence in sequences]

    @property
    def is_crowded(self) -> bool:
        return len(self.admitted) > _MOST_TO_SPECULATE

    @property
    def can_speculate(self) -> bool:
        """Draft tokens are cheap to check only while a step is bound by memory: no prompt, beams or crowd."""
        if not self.admitted or self.is_crowded:
            return False
        return all(each.beam_width == 1 and each.is_decoding for each in self.admitted)

    def add(self, request: Sequence) -> None:
        if not 0 < len(request.tokens) <= request.max_length <= self.limits.max_seq_len:
            raise ValueError("A sequence must have a prompt, and fit in max_seq_len.")
        if request.beam_width > self.limits.max_batch_size:
            raise ValueError("A beam search must fit in max_batch_size.")
        if (blocks := _beam_blocks(request)) > self.pool.capacity:
            raise BadInputError(
                f"These beams may need {blocks * BLOCK_TOKENS} tokens of KV cache, "
                f"and it holds {self.pool.capacity * BLOCK_TOKENS} (kv_cache_tokens).",
                "Lower max_tokens or beam_width.",
            )
        self.waiting.append(request)

    def remove(self, request: Sequence) -> None:
        if request in self.admitted:
            for sequence in self.admitted.pop(request):
                self._release(sequence, take_snapshot=request.beam_width == 1)
        elif request in self.waiting:
            self.waiting.remove(request)

    def _release(self, sequence: Sequence, take_snapshot: bool) -> None:
        self.cache.release(sequence.lease, take_snapshot)
        sequence.lease = Lease()

    def admit(self) -> None:
        """Settles which requests run in the next step: preempts until their tokens fit, or starts waiting ones."""
        while not self.cache.has_room((sequence.lease, len(sequence.tokens)) for sequence in self.running):
            self._preempt()
        while self.waiting and self._can_start(self.waiting[0]):
            request = self.waiting.popleft()
            request.lease = self.cache.lease(request.tokens[: request.first_output], request.history_length)
            if not request.has_started:
                request.has_started = True
                request.reused = request.lease.computed
            self.admitted[request] = [request]

    def _preempt(self) -> None:
        youngest = next(request for request in reversed(self.admitted) if request.beam_width == 1)
        self.remove(youngest)
        self.waiting.appendleft(youngest)
        self.preemptions += 1

    def _can_start(self, request: Sequence) -> bool:
        requests = [*self.admitted, request]
        if request.is_held or sum(each.beam_width for each in requests) > self.limits.max_batch_size:
            return False
        if sum(map(_beam_blocks, requests)) > self.pool.capacity:
            return False
        running = self.running
        if any(self._is_reading_for(sequence, request) for sequence in running):
            return False
        # Each gets a block to grow into, so that a request is not preempted just after its prompt was read.
        lengths = [(each.lease, min(len(each.tokens) + BLOCK_TOKENS, each.max_length)) for each in [*running, request]]
        if self.cache.has_room(lengths):
            return True
        return self.cache.has_room(lengths, self.cache.shared_blocks(request.tokens[: request.first_output]))

    @staticmethod
    def _is_reading_for(reader: Sequence, request: Sequence) -> bool:
        """Whether `reader` is about to compute tokens that the request can reuse if it waits."""
        if reader.is_decoding or len(request.tokens) <= BLOCK_TOKENS:
            return False
        ahead = reader.lease.computed + BLOCK_TOKENS
        return reader.tokens[:ahead] == request.tokens[:ahead]

    def schedule(self) -> dict[Sequence, Span]:
        """After `admit`: the next step's spans. Drafts are cut to what the cache has room for."""
        decoding: list[Sequence] = []
        prompts: list[Sequence] = []
        for sequence in self.running:
            (decoding if sequence.is_decoding else prompts).append(sequence)
        if any(sequence.draft for sequence in decoding):
            for sequence in decoding:  # before a draft token can take a block that another sequence needs
                self.cache.reserve(sequence.lease, len(sequence.tokens))
        spans = {sequence: self._decode_span(sequence) for sequence in decoding}
        budget = self.limits.prefill_tokens
        if decoding:
            budget = min(budget, self.limits.prefill_tokens_beside_decoding)
        for sequence, count in self._share_prefill(prompts, budget).items():
            spans[sequence] = self._prefill_span(sequence, count)
        return spans

    def _decode_span(self, sequence: Sequence) -> Span:
        if sequence.draft:
            self._trim_draft(sequence)
        tokens = [sequence.tokens[-1], *sequence.draft]
        return self.cache.span(sequence.lease, tokens, len(sequence.tokens) - 1, len(tokens), len(sequence.draft))

    def _trim_draft(self, sequence: Sequence) -> None:
        draft = sequence.draft
        del draft[self.cache.draft_room :]
        while draft and not self.cache.has_room([(sequence.lease, len(sequence.tokens) + len(draft))]):
            draft.pop()

    def _share_prefill(self, prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
        """How many tokens each prompt reads. The oldest goes first, but a long one shares with short ones."""
        turns = [(sequence, budget) for sequence in prompts]
        if prompts and prompts[0].pending > _LONG_PROMPT_STEPS * self.limits.prefill_tokens:
            short = [sequence for sequence in prompts if sequence.pending <= self.limits.prefill_tokens // 2]
            if short:
                turns = [(short[0], budget // 2), *(turn for turn in turns if turn[0] is not short[0])]
        counts, scores_left = {}, MAX_SCORED_TOKENS
        for sequence, most in turns:
            count = min(sequence.pending, most, budget)
            if sequence.unscored:
                count = min(count, scores_left)
                scores_left -= count
            if count:
                counts[sequence] = count
                budget -= count
        return counts

    def _prefill_span(self, sequence: Sequence, count: int) -> Span:
        start = sequence.lease.computed
        outputs = max(start + count - max(sequence.first_output, start), 0)
        return self.cache.span(sequence.lease, sequence.tokens[start : start + count], start, outputs)

    def advance(self, sequence: Sequence, span: Span, accepted: int) -> None:
        """After a step: keeps the span's state, up to the last of the `accepted` draft tokens."""
        self.cache.commit(sequence.lease, sequence.tokens, span.end - len(sequence.draft) + accepted)
        sequence.draft = []

    def branch(self, request: Sequence, branches: list[tuple[Sequence, int]]) -> None:
        """Replaces a search's beams: each new one is a parent and a token. Call it after the step's last `advance`."""
        parents = {parent for parent, _ in branches}
        for sequence in self.admitted[request]:
            if sequence not in parents:
                self._release(sequence, take_snapshot=False)
        beams: list[Sequence] = []
        for parent, _ in branches:
            # A parent's first child takes over its sequence.
            beams.append(self._fork(parent) if parent in beams else parent)
        for beam, (_, token) in zip(beams, branches, strict=True):
            beam.tokens.append(token)
        self.admitted[request] = beams

    def _fork(self, sequence: Sequence) -> Sequence:
        while not self.cache.can_fork(sequence.lease):
            self._preempt()
        twin = Sequence(list(sequence.tokens), sequence.max_length, lease=self.cache.fork(sequence.lease))
        twin.prompt_length = sequence.prompt_length
        return twin
