"""What one HTTP request asks for: some choices for each of its prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from llama_wizard.errors import OptionError
from llama_wizard.generation import Chunk, Request, Usage

MOST_ANSWERS = 256


def join_chunks(chunks: Sequence[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        scores=tuple(score for chunk in chunks for score in chunk.scores),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=tuple(call for chunk in chunks for call in chunk.tool_calls),
    )


def _mean_logprob(answer: Chunk) -> float:
    count = answer.usage.completion_tokens if answer.usage else len(answer.scores)
    return sum(score.logprob or 0 for score in answer.scores[len(answer.scores) - count :]) / max(count, 1)


@dataclass(frozen=True)
class Order:
    """The prompts share their options."""

    prompts: Sequence[Request]
    stream: bool
    n: int = 1
    best_of: int | None = None

    def __post_init__(self) -> None:
        width = self.prompts[0].sampling.beam_width or 1
        if width > 1 and self.n > width:
            raise OptionError("n", f"n is {self.n}, but the search has only {width} beams.", "Raise beam_width.")
        if self.best_of is not None and self.best_of < self.n:
            raise OptionError("best_of", "best_of is less than n.", "Raise it, or leave it out.")
        if self._ranks and (self.stream or width > 1):
            raise OptionError("best_of", "best_of can't be streamed or used with beams.", "Leave it out.")
        if (count := len(self.prompts) * max(self.n, self._tries)) > MOST_ANSWERS:
            problem = f"n and the prompts come to {count} answers, and one request may have {MOST_ANSWERS}."
            raise OptionError("n", problem, "Split the request.")

    @property
    def _ranks(self) -> bool:
        return (self.best_of or self.n) > self.n

    @cached_property
    def _searches(self) -> bool:
        return self.prompts[0].sampling.searches_beams

    @property
    def _tries(self) -> int:
        """Requests to the provider for each prompt. One beam search gives all of a prompt's choices."""
        return 1 if self._searches else self.best_of or self.n

    @cached_property
    def requests(self) -> list[Request]:
        sampling = self.prompts[0].sampling
        if self._ranks and sampling.logprobs is None:
            sampling = replace(sampling, logprobs=0)
        seed = sampling.seed
        tries = [
            replace(sampling, seed=seed + at) if at and seed is not None else sampling for at in range(self._tries)
        ]
        return [replace(prompt, sampling=each) for prompt in self.prompts for each in tries]

    def choices(self, index: int, chunk: Chunk) -> list[tuple[int, Chunk]]:
        """A chunk of `requests[index]`, as pieces of numbered choices."""
        if not self._searches:
            return [(index, chunk)]
        beams = [chunk, *chunk.runners_up][: self.n]
        if chunk.finish_reason and len(beams) < self.n:
            raise OptionError("n", f"n is {self.n}, but this provider's beam search gave {len(beams)}.", "Lower n.")
        return list(enumerate(beams, start=index * self.n))

    def best(self, answers: list[Chunk]) -> list[Chunk]:
        if not self._ranks:
            return answers
        groups = (answers[at : at + self._tries] for at in range(0, len(answers), self._tries))
        return [answer for group in groups for answer in sorted(group, key=_mean_logprob, reverse=True)[: self.n]]

    def usage(self, of_choices: dict[int, Usage]) -> Usage:
        """A prompt counts once, however many answers it got."""
        firsts = [usage for index, usage in of_choices.items() if index % max(self.n, self._tries) == 0]
        return Usage(
            sum(usage.prompt_tokens for usage in firsts),
            sum(usage.completion_tokens for usage in of_choices.values()),
            sum(usage.cached_tokens for usage in firsts),
            sum(usage.reasoning_tokens for usage in of_choices.values()),
        )
