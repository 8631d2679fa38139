"""The log-probabilities of prompts. Requests that score the same prompt, as the choices of one do, share the work."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from llama_wizard.providers.reference.engine.sampler import score
from llama_wizard.providers.reference.engine.sequence import Sequence
from llama_wizard.providers.reference.model.batch import Score
from llama_wizard.providers.reference.model.forward import Logits
from llama_wizard.providers.reference.model.limits import MAX_SCORED_TOKENS


@dataclass
class _ScoredPrompt:
    tokens: list[int]
    alternatives: int
    scores: list[Score] = field(default_factory=list)  # from the second token on


class PromptScores:
    """Keeps a prompt's scores for as long as some request has not been given all of them."""

    def __init__(self) -> None:
        self._prompts: dict[Sequence, _ScoredPrompt] = {}

    def add(self, request: Sequence, alternatives: int) -> None:
        if not request.unscored:
            return
        for prompt in reversed(self._prompts.values()):
            if prompt.alternatives == alternatives and prompt.tokens == request.tokens:
                self._prompts[request] = prompt
                request.is_held = True  # until `replay` has seen that there is nothing more to reuse
                return
        self._prompts[request] = _ScoredPrompt(list(request.tokens), alternatives)

    def forget(self, request: Sequence) -> None:
        self._prompts.pop(request, None)

    def compute(self, request: Sequence, logits: Logits) -> list[Score]:
        """The next scores of the request's prompt, from as many of the leading rows as predict its tokens."""
        prompt = self._prompts[request]
        following = prompt.tokens[request.scored + 1 : request.scored + 1 + len(logits)]
        scores = [score(row, token, prompt.alternatives) for row, token in zip(logits, following, strict=False)]
        prompt.scores += scores[len(prompt.scores) - request.scored :]
        return self._give(request, scores)

    def replay(self, request: Sequence, running: Iterable[Sequence]) -> list[Score]:
        """For a waiting request: one step's worth of the scores that another has computed.

        The request is held back for as long as there are more of them, or more are on their way.
        """
        if request not in self._prompts:
            return []
        prompt = self._prompts[request]
        known = prompt.scores
        is_being_scored = any(self._prompts.get(other) is prompt for other in running)
        scores = self._give(request, known[request.scored : request.scored + MAX_SCORED_TOKENS])
        request.is_held = bool(request.unscored) and (is_being_scored or request.scored < len(known))
        return scores

    def _give(self, request: Sequence, scores: list[Score]) -> list[Score]:
        request.scored += len(scores)
        if not request.unscored:
            self.forget(request)
        return scores
