"""One request's answer: the engine's outputs, turned into chunks of text."""

from llama_wizard.generation import Chunk, Sampling, TokenScore, Usage
from llama_wizard.providers.reference.engine import Output
from llama_wizard.providers.reference.sampler import Score
from llama_wizard.providers.reference.streaming import Detokenizer, StopFilter
from llama_wizard.providers.reference.text import ModelText


class Answer:
    def __init__(
        self, text: ModelText, prompt: list[int], sampling: Sampling, echo: str | None, continues_text: bool
    ) -> None:
        """`echo` is the prompt's text, if the answer is to start with it."""
        self.prompt, self.sampling = prompt, sampling
        self.scores_prompt = echo is not None and sampling.logprobs is not None
        self._text = text
        self._echo = echo
        self._detokenizer = Detokenizer(text.decode, prompt if continues_text else ())
        self._stops = StopFilter(sampling.stop)
        self._scores = [TokenScore(prompt[0], text.token_text(prompt[0]), None)] if self.scores_prompt else []
        self._generated = 0

    def _describe(self, token: int, score: Score) -> TokenScore:
        name = self._text.token_text
        alternatives = tuple(TokenScore(other, name(other), logprob) for other, logprob in score.alternatives)
        return TokenScore(token, name(token), score.logprob, alternatives)

    def advance(self, output: Output) -> Chunk | None:
        """None while the prompt is still being read."""
        for score in output.prompt_scores:
            self._scores.append(self._describe(self.prompt[len(self._scores)], score))
        if not output.tokens and not output.finish_reason:
            return None

        text, self._echo = self._echo or "", None
        for index, token in enumerate(output.tokens):
            self._generated += 1
            if output.scores:
                self._scores.append(self._describe(token, output.scores[index]))
            if token not in self._text.end_tokens or self.sampling.ignore_eos:
                text += self._stops.push(self._detokenizer.push(token))
            if self._stops.stopped:
                break
        if output.finish_reason and not self._stops.stopped:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()

        reason = "stop" if self._stops.stopped else output.finish_reason
        usage = Usage(len(self.prompt), self._generated, output.sequence.reused) if reason else None
        scores, self._scores = tuple(self._scores), []
        return Chunk(text, scores, reason, usage)
