"""A scheduled step, and how the next one is scheduled and launched before this one has been postprocessed.

A card would stand idle while the host appends tokens, schedules and lays out a batch. Without draft tokens, the next
step's shape does not depend on which tokens are drawn, so nearly all of that can be done while the card works.
"""

from llama_wizard.providers.reference.engine.scheduler import Scheduler
from llama_wizard.providers.reference.engine.sequence import Sequence
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.forward import Cache, Prepare, do_nothing

_PLACEHOLDER = -1  # for a token that is still being drawn


class Step:
    """Spans as one batch, with the cache ready for it."""

    def __init__(self, scheduler: Scheduler, storage: Cache) -> None:
        """After the scheduler's `admit`."""
        self.spans = scheduler.schedule()
        if self.spans:
            scheduler.cache.run_copies(storage)
        self.batch = Batch(list(self.spans.values()))
        self.places: dict[Sequence, slice] = {}  # among the output rows
        row = 0
        for sequence, span in self.spans.items():
            self.places[sequence] = slice(row, row + span.outputs)
            row += span.outputs


class EarlyStep(Step):
    """The step after one that is still running, in which each sequence draws at most one token.

    A request that is stopped or cancelled meanwhile leaves a row in it, whose result is thrown away.
    """

    def __init__(self, running: Step, scheduler: Scheduler, storage: Cache, prepare: Prepare) -> None:
        self._scheduler = scheduler
        self.ran_out_of_memory = False  # at its launch. That is kept for its own turn, so the step before still counts.
        drawing = self._commit(running)
        for sequence in drawing:
            sequence.tokens.append(_PLACEHOLDER)
        try:
            scheduler.admit()
            super().__init__(scheduler, storage)
        finally:
            for sequence in drawing:
                sequence.tokens.pop()
        # For each placeholder: its span, its row in this batch, and the running step's row that draws its token.
        self._gaps: list[tuple[Span, int, int]] = [
            (span, end_row - 1, running.places[sequence].start)
            for (sequence, span), end_row in zip(self.spans.items(), self.batch.starts[1:], strict=True)
            if span.end > len(sequence.tokens)
        ]
        self._launch = prepare(self.batch) if self.spans else do_nothing

    def _commit(self, running: Step) -> list[Sequence]:
        """Gives the sequences that draw a token and go on. One that reaches its length gives up its place now."""
        drawing = []
        for sequence, span in running.spans.items():
            self._scheduler.advance(sequence, span, accepted=0)
            if span.outputs and len(sequence.tokens) + 1 >= sequence.max_length:
                self._scheduler.remove(sequence)
            elif span.outputs:
                drawing.append(sequence)
        return drawing

    def launch(self, drawn: list[int]) -> None:
        """With the tokens of the step before. Where none could be drawn, any will do, since that request fails."""
        for span, row, source in self._gaps:
            span.tokens[-1] = self.batch.tokens[row] = max(drawn[source], 0)
        try:
            self._launch()
        except MemoryError:
            self.ran_out_of_memory = True

    def drop(self, sequence: Sequence) -> None:
        """Before a request is removed. Its span is left unused, but a recurrent state has read it for good."""
        span = self.spans.pop(sequence, None)
        # A request that failed never took the span's last token, so its state is lost.
        if span and span.state_writes and span.end <= len(sequence.tokens) and not self.ran_out_of_memory:
            self._scheduler.advance(sequence, span, accepted=0)
