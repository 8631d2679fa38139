"""Decides how many draft tokens are worth checking, from measured step times and hit rates.

The engine samples every token as it would without them, and keeps a draft token only when the two are
equal. So nothing here decides a token: it only changes how many are computed in a step.
"""

import statistics
from collections import defaultdict, deque
from dataclasses import dataclass

from llama_wizard.providers.reference.engine.drafts import MATCH_LENGTHS, DraftModel, PromptLookup
from llama_wizard.providers.reference.engine.sequence import Sequence
from llama_wizard.providers.reference.model.batch import shared_length
from llama_wizard.providers.reference.model.limits import MAX_DRAFT_TOKENS

_DRAFT_MODEL = 0  # as a source of drafts; the others are look-ups, named by their match's length
_PRIOR_HIT_RATES = {_DRAFT_MODEL: 0.6} | {length: min(0.85, 0.15 * length) for length in MATCH_LENGTHS}
_FRESH_STEPS = 128  # timings expire, as the context grows and the machine's load changes
_UNTRIED_ROW_COST = 0.04  # optimistic, so that a wider step gets tried and measured
_REQUIRED_GAIN = 1.03
_CATCH_UP_TOKENS_PER_STEP = 6  # how many prompt tokens a draft model reads in one decoding step's time
_PLANNING_HORIZON = 200  # the most tokens over which the cost of catching up is spread


class HitRate:
    """The chance that a draft token is right given that those before it were, weighted to recent drafts."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits = self._tries = 0.0

    @property
    def value(self) -> float:
        return (self._hits + 4 * self._prior) / (self._tries + 4)

    def update(self, hits: int, tries: int, memory: float = 0.95) -> None:
        self._hits = self._hits * memory + hits
        self._tries = self._tries * memory + tries


class StepTimes:
    """Recent forward-pass times by number of rows."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=3))
        self._recorded_at: dict[int, int] = {}
        self._medians: dict[int, float] = {}
        self._step = 0

    def record(self, rows: int, seconds: float) -> None:
        self._step += 1
        self._samples[rows].append(seconds)
        self._recorded_at[rows] = self._step
        self._medians[rows] = statistics.median_low(self._samples[rows])
        for stale in [count for count, step in self._recorded_at.items() if self._step - step > _FRESH_STEPS]:
            del self._samples[stale], self._recorded_at[stale], self._medians[stale]

    def knows(self, rows: int) -> bool:
        return rows in self._medians

    def estimate(self, rows: int) -> float:
        below = max(count for count in self._medians if count <= rows)
        seconds = self._medians[below] * (1 + _UNTRIED_ROW_COST * (rows - below))
        # Fewer rows never cost more, so a slow outlier is overruled by any wider step.
        return min([seconds, *(time for count, time in self._medians.items() if count > rows)])


@dataclass
class _Draft:
    source: int
    tokens: list[int]
    position: int


class Speculator:
    """Proposes draft tokens before a step, and learns from what the step accepted and how long it took."""

    def __init__(self, draft_model: DraftModel | None = None) -> None:
        self._draft_model = draft_model
        self._draft_seconds = 0.0
        self._times = StepTimes()
        self._rates = {source: HitRate(prior) for source, prior in _PRIOR_HIT_RATES.items()}
        self._lookups: dict[Sequence, PromptLookup] = defaultdict(PromptLookup)
        self._unchecked: list[tuple[Sequence, _Draft]] = []

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        if self._draft_model:
            self._draft_model.forget(sequence)

    def propose(self, sequences: list[Sequence], most: int) -> None:
        """Sets the `draft` of each running sequence, with at most `most` tokens in all."""
        for preempted in self._lookups.keys() - sequences:
            self.forget(preempted)
        drafts: dict[Sequence, _Draft] = {}
        for sequence in sequences:
            length, tokens = self._lookups[sequence].draft(sequence.tokens, _room(sequence))
            if tokens:
                drafts[sequence] = _Draft(length, tokens, len(sequence.tokens))
        # Even a look-up that goes unused shows, for free, whether its first token was right.
        self._unchecked = list(drafts.items())
        rows = len(sequences)
        if not self._times.knows(rows):  # time a plain step first
            return
        if self._draft_model:
            drafted = self._ask_model(self._draft_model, sequences, drafts, most)
            self._unchecked += drafted.items()
            drafts |= drafted

        chances = [
            (self._rates[draft.source].value ** (depth + 1), sequence)
            for sequence, draft in drafts.items()
            for depth in range(len(draft.tokens))
        ]
        chances.sort(key=lambda pair: -pair[0])
        expected = float(rows)
        best_count, best_speed = 0, _REQUIRED_GAIN * rows / self._times.estimate(rows)
        for count, (chance, _) in enumerate(chances[:most], start=1):
            expected += chance
            if (speed := expected / self._times.estimate(rows + count)) > best_speed:
                best_count, best_speed = count, speed
        for _, sequence in chances[:best_count]:
            sequence.draft.append(drafts[sequence].tokens[len(sequence.draft)])

    def _ask_model(
        self, model: DraftModel, sequences: list[Sequence], lookups: dict[Sequence, _Draft], most: int
    ) -> dict[Sequence, _Draft]:
        rows, rate = len(sequences), self._rates[_DRAFT_MODEL].value
        wanting = [
            sequence
            for sequence in sequences
            if _room(sequence)
            and (sequence not in lookups or self._rates[lookups[sequence].source].value < rate - 0.1)
            and model.follow(sequence)
        ]
        if not wanting:
            return {}
        # Estimate its time from its size at first: reading a long prompt just to time it could cost seconds.
        self._draft_seconds = self._draft_seconds or model.relative_size * self._times.estimate(rows)

        def seconds_per_token(depth: int) -> float:
            tokens = rows + len(wanting) * sum(rate**index for index in range(1, depth + 1))
            return (self._times.estimate(rows + len(wanting) * depth) + depth * self._draft_seconds) / tokens

        deepest = min(most // len(wanting), model.deepest(len(wanting)), *map(_room, wanting))
        depth = min(range(deepest + 1), key=seconds_per_token)
        catching_up = sum(map(model.backlog, wanting)) * self._draft_seconds / _CATCH_UP_TOKENS_PER_STEP
        remaining = sum(min(s.max_length - len(s.tokens), _PLANNING_HORIZON) for s in wanting)
        if seconds_per_token(depth) * _REQUIRED_GAIN + catching_up / remaining >= seconds_per_token(0):
            # Let its poor record decay, so that the model is tried again once in a long while.
            self._rates[_DRAFT_MODEL].update(0, 0, memory=0.99)
            self._draft_seconds *= 0.998
            return {}
        if not model.catch_up(wanting):
            return {}
        drafts, seconds = model.draft(wanting, depth)
        self._draft_seconds = (self._draft_seconds * 2 + seconds) / 3
        return {s: _Draft(_DRAFT_MODEL, tokens, len(s.tokens)) for s, tokens in zip(wanting, drafts, strict=True)}

    def observe(self, rows: int, seconds: float) -> None:
        """Learns from the step that followed `propose`."""
        self._times.record(rows, seconds)
        for sequence, draft in self._unchecked:
            chosen = sequence.tokens[draft.position :]
            hits = shared_length(draft.tokens, chosen)
            self._rates[draft.source].update(hits, min(hits + 1, len(draft.tokens), len(chosen)))
        self._unchecked = []


def _room(sequence: Sequence) -> int:
    """The longest draft that fits before the sequence's end."""
    return min(MAX_DRAFT_TOKENS, sequence.max_length - len(sequence.tokens) - 1)
