"""What one HTTP request asks for: some choices for each of its prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from llama_wizard.errors import OptionError
from llama_wizard.generation import Chunk, Request, Sampling, Usage
from llama_wizard.server.bodies import note_ignored

MOST_ANSWERS = 256
MOST_PROMPT_SCORES = 1_000_000
THINKING_HINT = "chat_template_kwargs"
_MANY_ANSWERS = 8

T = TypeVar("T")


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
    """One HTTP request in the provider's terms. Its prompts differ in nothing but their `prompt`."""

    prompts: Sequence[Request]
    stream: bool
    n: int = 1
    best_of: int | None = None
    hints: frozenset[str] = frozenset()  # sampling options, or THINKING_HINT, to leave out if the provider refuses them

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
    def _sampling(self) -> Sampling:
        sampling = self.prompts[0].sampling
        return replace(sampling, logprobs=0) if self._ranks and sampling.logprobs is None else sampling

    @property
    def _scores_prompts(self) -> bool:
        return self.prompts[0].echo and self._sampling.logprobs is not None

    @property
    def _shares_echo(self) -> bool:
        """Whether each prompt is scored once, by a request of its own, instead of by each of its choices."""
        return self._scores_prompts and self._tries > 1

    @property
    def is_costly(self) -> bool:
        """Whether preparing it may take long, however short its text."""
        first = self.prompts[0]
        has_grammar = first.json_schema is not None or first.tool_choice != "auto" or any(t.strict for t in first.tools)
        return has_grammar or len(self.requests) > _MANY_ANSWERS

    @cached_property
    def requests(self) -> list[Request]:
        """Each prompt's tries in turn. With a shared echo, one more request for each prompt follows them."""
        sampling = self._sampling
        tries = [sampling]
        for at in range(1, self._tries):
            tries.append(sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + at))
        echo = self.prompts[0].echo and not self._shares_echo
        requests = [replace(prompt, sampling=each, echo=echo) for prompt in self.prompts for each in tries]
        if self._shares_echo:
            only_scores = Sampling(max_tokens=0, logprobs=sampling.logprobs)
            requests += [Request(prompt.prompt, only_scores, echo=True) for prompt in self.prompts]
        return requests

    def attempt(self, ask: Callable[[Request], T], request: Request) -> T:
        """Asks a provider, and again without each hint that it refuses."""
        hints = set(self.hints)
        while True:
            try:
                return ask(request)
            except OptionError as error:
                if error.option not in hints:
                    raise
                hints.remove(error.option)
                if error.option == THINKING_HINT:
                    request = replace(request, template_options={})
                else:
                    note_ignored(error.option)
                    unset: dict[str, Any] = {error.option: None}
                    request = replace(request, sampling=replace(request.sampling, **unset))

    def check_prompt_scores(self, count_tokens: Callable[[Request], int]) -> None:
        """Refuses an echo whose log-probabilities would be too many to hold and to write."""
        if not self._scores_prompts:
            return
        most_tokens = MOST_PROMPT_SCORES // (self.n * (1 + (self._sampling.logprobs or 0)))
        # Counting is slow, and a short text can't have too many tokens: it has about one a byte at most.
        if 4 * sum(len(each.prompt) for each in self.prompts) <= most_tokens:
            return
        if (tokens := sum(map(count_tokens, self.prompts))) > most_tokens:
            problem = f"echo would score {tokens} tokens, and with this n and logprobs it may score {most_tokens}."
            raise OptionError("logprobs", problem, "Lower logprobs or n, or split the request.")

    def echoed_choices(self, index: int) -> range | None:
        """The choices that start with the answer to `requests[index]`, if that request is a shared echo."""
        first = (index - len(self.prompts) * self._tries) * self._tries
        return range(first, first + self._tries) if first >= 0 else None

    def waiting_for_echo(self) -> dict[int, list[Chunk]]:
        return {index: [] for index in range(len(self.prompts) * self._tries)} if self._shares_echo else {}

    def pieces(self, index: int, chunk: Chunk) -> list[tuple[int, Chunk]]:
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


class Choices:
    """Sorts the chunks of an order's requests into its choices, as they arrive."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._ready: dict[int, list[Chunk]] = {}
        self._held = order.waiting_for_echo()  # what a choice generates before its echo is complete
        self._usages: dict[int, Usage] = {}

    def add(self, request: int, chunk: Chunk) -> None:
        if echoed := self._order.echoed_choices(request):
            for index in echoed:
                ready = self._ready.setdefault(index, [])
                ready.append(Chunk(chunk.text, chunk.scores))
                if chunk.finish_reason:
                    ready += self._held.pop(index)
            return
        for index, piece in self._order.pieces(request, chunk):
            (self._held if index in self._held else self._ready).setdefault(index, []).append(piece)
            if piece.usage:
                self._usages[index] = piece.usage

    def take(self) -> dict[int, Chunk]:
        """What each choice has gained since the last call, in the order of the choices."""
        taken = {index: join_chunks(self._ready[index]) for index in sorted(self._ready)}
        self._ready = {}
        return taken

    @property
    def has_usage(self) -> bool:
        return bool(self._usages)

    @property
    def usage(self) -> Usage:
        return self._order.usage(self._usages)
