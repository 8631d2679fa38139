"""Steps a batch of sequences: schedule, run, sample. Token ids in, token ids out."""

import math
import random
import time
from dataclasses import dataclass, field

import torch

from llama_wizard.errors import MachineError, UserError
from llama_wizard.generation import FinishReason, Sampling
from llama_wizard.providers.reference.batch import Batch, Span
from llama_wizard.providers.reference.kernels.interface import Logits
from llama_wizard.providers.reference.sampler import Sampler, Score, score
from llama_wizard.providers.reference.scheduler import Limits, Scheduler, Sequence
from llama_wizard.providers.reference.speculation import Speculator
from llama_wizard.providers.reference.startup import LoadedModel


@dataclass
class Output:
    """What one step did for one sequence."""

    sequence: Sequence
    prompt_scores: list[Score] = field(default_factory=list)  # continuing from the prompt's second token
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None


class Engine:
    """Not thread-safe: one thread adds, removes and steps."""

    def __init__(
        self,
        loaded: LoadedModel,
        limits: Limits,
        end_tokens: frozenset[int] = frozenset(),
        speculator: Speculator | None = None,
        seed: int | None = None,
    ) -> None:
        self.scheduler = Scheduler(limits)
        self._loaded = loaded
        self._end_tokens = end_tokens
        self._speculator = speculator
        self._seeds = random.Random(seed)
        self._requests: dict[Sequence, tuple[Sampling, Sampler]] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def add(self, prompt: list[int], sampling: Sampling, scores_prompt: bool = False) -> Sequence:
        vocabulary = self._loaded.model.spec.vocab_size
        if not all(0 <= token < vocabulary for token in prompt):
            raise ValueError("A token id is outside the vocabulary.")
        longest = self.scheduler.limits.max_seq_len
        if sampling.max_tokens is not None:
            longest = min(longest, len(prompt) + sampling.max_tokens)
        sequence = Sequence(list(prompt), longest, scores_prompt)
        self.scheduler.add(sequence)
        seed = self._seeds.getrandbits(64) if sampling.seed is None else sampling.seed
        self._requests[sequence] = (sampling, Sampler(sampling, seed))
        return sequence

    def remove(self, sequence: Sequence) -> None:
        if self._requests.pop(sequence, None):
            self.scheduler.remove(sequence)
            if self._speculator:
                self._speculator.forget(sequence)

    def step(self) -> list[Output]:
        try:
            outputs = self._compute()
        except (torch.OutOfMemoryError, MemoryError):
            error = MachineError("The device ran out of memory.", "Lower max_batch_size, or free some memory.")
            outputs = [Output(sequence, error=error) for sequence in self.scheduler.running]
        for output in outputs:
            if output.finish_reason or output.error:
                self.remove(output.sequence)
        return outputs

    def _compute(self) -> list[Output]:
        scheduler = self.scheduler
        scheduler.admit()
        for source, target in scheduler.pool.take_copies():
            self._loaded.model.cache.copy_block(source, target)
        if not scheduler.running:
            return []
        # Beside a prompt, a step is bound by arithmetic, so checking guesses is no longer cheap.
        speculator = self._speculator if all(s.is_decoding for s in scheduler.running) else None
        if speculator:
            speculator.propose(scheduler.running)

        spans = scheduler.schedule()
        batch = Batch(list(spans.values()))
        started = time.perf_counter()
        logits = self._loaded.forward(batch)
        seconds = time.perf_counter() - started

        outputs, row = [], 0
        for sequence, span in spans.items():
            try:
                outputs.append(self._advance(sequence, span, logits[row : row + span.outputs]))
            except Exception as error:  # one request's failure is its own
                outputs.append(Output(sequence, error=error))
            row += span.outputs
        if speculator:
            speculator.observe(len(batch.tokens), seconds)
        return outputs

    def _advance(self, sequence: Sequence, span: Span, logits: Logits) -> Output:
        sampling, sampler = self._requests[sequence]
        output, end = Output(sequence), span.start + len(span.tokens)
        if len(logits) and not math.isfinite(logits.max()):
            raise UserError("The model produced NaN or infinite logits.", "Try `--quantization bf16` or `fp32`.")

        for following, row in enumerate(logits, start=end - len(logits) + 1):
            if following < sequence.prompt_length:
                output.prompt_scores.append(score(row, sequence.tokens[following], sampling.logprobs or 0))
                continue
            if following < sequence.max_length:
                token = sampler.choose(row, sequence.tokens, sequence.prompt_length)
                sequence.tokens.append(token)
                output.tokens.append(token)
                if sampling.logprobs is not None:
                    output.scores.append(score(row, token, sampling.logprobs))
                if token in self._end_tokens and not sampling.ignore_eos:
                    output.finish_reason = "stop"
            if len(sequence.tokens) == sequence.max_length:
                output.finish_reason = output.finish_reason or "length"
            # The next row counts only if it was computed from the token that we really chose.
            if output.finish_reason or following == end or span.tokens[following - span.start] != token:
                end = following
                break
        self.scheduler.advance(sequence, end)
        return output
