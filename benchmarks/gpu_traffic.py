"""Times random requests through the engine, so that scheduling and sampling count."""

import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.loading.load import LoadedModel
from llama_wizard.providers.reference.model.batch import Batch, Draw
from llama_wizard.providers.reference.model.limits import Limits

PROMPT_TOKENS, SHORT_ANSWER, STEPS, ROUNDS = 32, 128, 50, 3
GREEDY = Sampling(temperature=0)
MIXED = Sampling(temperature=1, top_p=0.9)  # and one stream asks for log-probabilities too, as in real traffic


@dataclass(frozen=True)
class StepTime:
    """Median seconds."""

    whole: float
    waiting: float  # for the card, once the host has nothing left to do. The rest is the host's.


class Traffic:
    """One loaded model, and an engine that keeps its prefix cache from one measurement to the next."""

    def __init__(self, loaded: LoadedModel, limits: Limits) -> None:
        self._loaded, self._chance = loaded, random.Random(0)
        self._waited = 0.0
        self._engine = Engine(replace(loaded, sample=self._timed_sample if loaded.sample else None), limits)

    def _timed_sample(self, batch: Batch, draws: Iterable[Draw], meanwhile: Callable[[], None]) -> list[int]:
        assert self._loaded.sample is not None
        launched: list[float] = []

        def then_note_the_time() -> None:
            meanwhile()
            launched.append(time.perf_counter())

        tokens = self._loaded.sample(batch, draws, then_note_the_time)
        self._waited = time.perf_counter() - launched[0]
        return tokens

    def prompts(self, count: int, tokens: int) -> list[list[int]]:
        return [self._chance.choices(range(self._loaded.spec.vocab_size), k=tokens) for _ in range(count)]

    def run(self, prompts: list[list[int]], tokens: int, sampling: Sampling = GREEDY) -> list[StepTime]:
        for number, prompt in enumerate(prompts):
            logprobs = 1 if sampling is MIXED and number == 0 else None
            self._engine.add(prompt, replace(sampling, max_tokens=tokens, logprobs=logprobs))
        steps = []
        while self._engine.has_work:
            started = time.perf_counter()
            for output in self._engine.step():
                if output.error:
                    raise output.error
            steps.append(StepTime(time.perf_counter() - started, self._waited))
        return steps

    def seconds(self, prompt_tokens: int, answer_tokens: int) -> float:
        """Of one new request. The first run is left out, since it may compile."""
        runs = [self.run(self.prompts(1, prompt_tokens), answer_tokens) for _ in range(1 + ROUNDS)]
        return statistics.median(sum(step.whole for step in run) for run in runs[1:])

    def decoding_step(self, prompts: list[list[int]], sampling: Sampling) -> StepTime:
        """The prompts are read first, so that all streams then start together from the prefix cache."""
        self.run(prompts, 1)
        steps = self.run(prompts, STEPS, sampling)
        return StepTime(*map(statistics.median, zip(*((step.whole, step.waiting) for step in steps), strict=True)))

    def time_by_kernel(self, prompts: list[list[int]], tokens: int) -> list[tuple[str, float]]:
        """Each kernel's share of the card's time, the largest first. On a CPU there are none."""
        activities = torch.profiler.supported_activities()
        with torch.profiler.profile(activities=activities) as profile:
            self.run(prompts, tokens)
        times = Counter[str]()
        for event in profile.key_averages():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                times[event.key] += event.self_device_time_total
        return [(name, spent / (times.total() or 1)) for name, spent in times.most_common()]
