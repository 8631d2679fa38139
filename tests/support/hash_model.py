"""A model in plain Python that keeps each kind of state as the kernels do, and whose logits are a hash of it."""

from types import SimpleNamespace

import numpy as np

from llama_wizard.memory import BLOCK_TOKENS
from llama_wizard.providers.reference.engine.sampler import pick, score
from llama_wizard.providers.reference.model.forward import Runnable
from llama_wizard.state import StateSpec

VOCABULARY = 8
_LOGITS = np.random.default_rng(0).normal(0, 2, (1009, VOCABULARY)).astype(np.float32)
STATES = {
    "pages": StateSpec(),
    "pages+window": StateSpec(window=40),
    "window": StateSpec(pages=False, window=8),
    "pages+recurrent": StateSpec(recurrent=True),
    "recurrent": StateSpec(pages=False, recurrent=True),
    "all": StateSpec(window=32, recurrent=True),
}


def logits_after(tokens):
    """What the model must give, worked out with no cache."""
    digest = 0
    for token in tokens:
        digest = hash((digest, token))
    return _LOGITS[digest % len(_LOGITS)]


def pick_edited(logits, draw):
    """As a device samples."""
    return pick(draw.edits.applied_to(logits) if draw.edits else logits, draw)


class HashModel:
    """A cache entry is the hash of the tokens before it and the hash with its own token.

    A stale, foreign or overwritten entry then either breaks that chain, which fails at once, or changes the logits.
    """

    format = "fp32"

    def __init__(self, limits, state, wrong_every=0):
        capacity = limits.capacity(state)
        self.limits, self.state, self.wrong_every = limits, state, wrong_every
        self.pages = [[None] * BLOCK_TOKENS for _ in range(capacity.blocks * state.pages)]
        self.windows = [[None] * BLOCK_TOKENS for _ in range(capacity.window_blocks)]
        self.slots = [None] * capacity.recurrent_slots
        self.batches, self.fetched = [], []
        self.early_launches, self._launched = 0, {}

    def runnable(self, on_device=False, overlaps=False):
        device = {"sample": self.sample, "fetch_logits": self.fetch_logits} if on_device or overlaps else {}
        if overlaps:
            device |= {"prepare": self.prepare, "fetch_scores": lambda: self._scores}
        spec = SimpleNamespace(vocab_size=VOCABULARY)
        return Runnable(spec=spec, cache=self, forward=self.forward, weights_bytes=1, state=self.state, **device)

    @property
    def computed(self):
        return sum(len(batch.tokens) for batch in self.batches)

    def copy_block(self, source, target):
        self.pages[target] = list(self.pages[source])

    def copy_window_block(self, source, target):
        self.windows[target] = list(self.windows[source])

    def copy_slot(self, source, target):
        self.slots[target] = self.slots[source]

    def sample(self, batch, draws, meanwhile):
        self._kept = self.forward(batch)
        draws = list(draws)
        tokens = [pick_edited(row, draw) for row, draw in zip(self._kept, draws, strict=True)]
        self._scores = {
            at: score(self._kept[at], tokens[at], draw.alternatives)
            for at, draw in enumerate(draws)
            if draw.alternatives is not None
        }
        meanwhile()
        return tokens

    def prepare(self, batch):
        def launch():
            self._kept = None
            self._launched = {batch: self.forward(batch)}
            self.early_launches += 1

        return launch

    def fetch_logits(self, rows):
        self.fetched += rows
        return self._kept[rows]

    def forward(self, batch):
        if batch in self._launched:
            return self._launched.pop(batch)
        self._check(batch)
        self.batches.append(batch)
        chains = [self._write(span) for span in batch.spans]
        rows = []
        for span, chain in zip(batch.spans, chains, strict=True):
            for storage, table, first in self._tables(span):
                entries = [storage[table[at // BLOCK_TOKENS]][at % BLOCK_TOKENS] for at in range(first, span.end)]
                before, after = zip(*entries, strict=True)
                assert before[1:] == after[:-1] and list(after[-len(chain) :]) == chain
                assert first or before[0] == 0
            rows += chain[len(chain) - span.outputs :]
        wrong = [bool(self.wrong_every) and digest % self.wrong_every == 0 for digest in rows]
        return _LOGITS[[(digest + shift) % len(_LOGITS) for digest, shift in zip(rows, wrong, strict=True)]]

    def _tables(self, span):
        """Each paged storage, with the span's table for it and the first position that the span attends to."""
        if self.state.pages:
            yield self.pages, span.blocks, 0
        if self.state.window:
            yield self.windows, span.window_table, max(span.start - self.state.window + 1, 0)

    def _write(self, span):
        digests = set()
        if self.state.recurrent:
            digests.add(0 if span.state_slot is None else self.slots[span.state_slot])
        for storage, table, _ in self._tables(span):
            block, offset = divmod(span.start - 1, BLOCK_TOKENS)
            digests.add(storage[table[block]][offset][1] if span.start else 0)
        [digest] = digests  # every kind of state has read the same tokens
        chain = []
        for at, token in enumerate(span.tokens, span.start):
            chain.append(hash((digest, token)))
            for storage, table, _ in self._tables(span):
                storage[table[at // BLOCK_TOKENS]][at % BLOCK_TOKENS] = (digest, chain[-1])
            digest = chain[-1]
        for after, slot in span.state_writes:
            self.slots[slot] = chain[after - 1]
        return chain

    def _check(self, batch):
        """What `Span` and `Limits` promise the kernels."""
        assert 0 < len(batch.spans) <= self.limits.max_batch_size
        assert len(batch.tokens) <= self.limits.max_step_tokens
        assert len(batch.output_rows) <= self.limits.max_output_rows
        assert len(set(batch.slots)) == len(set(batch.window_slots)) == len(batch.tokens)
        assert batch.tokens == [token for span in batch.spans for token in span.tokens]
        used = []
        for span in batch.spans:
            assert span.tokens and span.end <= self.limits.max_seq_len
            assert min(span.tokens) >= 0
            assert all(0 <= block < len(self.windows) for block in span.window_blocks or ())
            if self.state.recurrent:
                counts, written = zip(*span.state_writes, strict=True)
                assert list(counts) == sorted(set(counts)) and counts[0] > 0 and counts[-1] == len(span.tokens)
                assert span.state_slot not in written[1:]
                used += [*written, *({span.state_slot} - {None, written[0]})]
        assert len(set(used)) == len(used)
