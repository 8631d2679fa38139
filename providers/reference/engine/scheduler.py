"""Decides which tokens each step computes. It holds no tensors."""

from collections import deque
from dataclasses import dataclass, field

from llama_wizard.memory import BLOCK_TOKENS
from llama_wizard.providers.reference.engine.blocks import BlockPool, Lease
from llama_wizard.providers.reference.model.batch import Span
from llama_wizard.providers.reference.model.limits import Limits


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what was generated
    max_length: int
    scores_prompt: bool = False  # needs logits at every position, so it can reuse nothing
    slots: int = 1  # its places in the batch: a beam search holds one for each beam from the start
    leader: "Sequence | None" = None  # for a beam, the sequence that its search began with
    prompt_length: int = field(init=False)
    reused: int = 0
    lease: Lease = field(default_factory=Lease)
    draft: list[int] = field(default_factory=list)  # guesses to check in the next step

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.lease.computed

    @property
    def is_decoding(self) -> bool:
        return self.lease.computed >= self.prompt_length


class Scheduler:
    """First come, first served. Every running sequence advances in every step."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        if not 0 < len(sequence.tokens) <= sequence.max_length <= self.limits.max_seq_len:
            raise ValueError("A sequence must have a prompt, and fit in max_seq_len.")
        if sequence.slots > self.limits.max_batch_size:
            raise ValueError("A beam search must fit in max_batch_size.")
        self.waiting.append(sequence)

    def fork(self, sequence: Sequence) -> Sequence:
        """A running twin, in one of the slots that the sequence's search holds."""
        twin = Sequence(list(sequence.tokens), sequence.max_length, leader=sequence.leader or sequence)
        twin.prompt_length, twin.lease = sequence.prompt_length, self.pool.fork(sequence.lease, sequence.tokens)
        self.running.append(twin)
        return twin

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence.lease)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def admit(self) -> None:
        while self.waiting and self._can_start(self.waiting[0]):
            sequence = self.waiting.popleft()
            # The last token is always computed, for its logits.
            sequence.lease = self.pool.lease([] if sequence.scores_prompt else sequence.tokens[:-1])
            sequence.reused = sequence.lease.computed
            self.running.append(sequence)

    def _can_start(self, sequence: Sequence) -> bool:
        if sequence.slots + sum(other.slots for other in self.running) > self.limits.max_batch_size:
            return False
        # Several answers to one prompt wait for the first to read it, and then share its blocks.
        can_share = len(sequence.tokens) > BLOCK_TOKENS and not sequence.scores_prompt
        return not (can_share and any(s.tokens == sequence.tokens and not s.is_decoding for s in self.running))

    def schedule(self) -> dict[Sequence, Span]:
        spans = {sequence: self._span(sequence, 1) for sequence in self.running if sequence.is_decoding}
        budget = self.limits.prefill_tokens_beside_decoding if spans else self.limits.prefill_tokens
        # Prompts share the budget evenly, and what a short one leaves goes to the longer ones.
        prompts = sorted((s for s in self.running if not s.is_decoding), key=lambda s: s.pending)
        for index, sequence in enumerate(prompts):
            count = min(sequence.pending, max(1, budget // (len(prompts) - index)))
            spans[sequence] = self._span(sequence, count)
            budget -= count
        return spans

    def _span(self, sequence: Sequence, count: int) -> Span:
        start = sequence.lease.computed
        tokens = sequence.tokens[start : start + count] + sequence.draft
        self.pool.reserve(sequence.lease, start + len(tokens))
        wants_every_row = sequence.is_decoding or sequence.scores_prompt
        outputs = len(tokens) if wants_every_row else int(count == sequence.pending)
        return Span(tokens, start, sequence.lease.blocks, outputs)

    def advance(self, sequence: Sequence, computed: int) -> None:
        """After a step: the cache is right for the first `computed` tokens."""
        self.pool.commit(sequence.lease, sequence.tokens, computed)
        sequence.draft = []
