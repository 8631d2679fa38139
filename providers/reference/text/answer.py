"""One request's answer: the engine's outputs, turned into chunks of text."""

from functools import partial

from llama_wizard.generation import Chunk, FinishReason, TokenScore, ToolCall, Usage
from llama_wizard.providers.reference.engine.continuation import Output
from llama_wizard.providers.reference.model.batch import Score
from llama_wizard.providers.reference.text.detokenizer import INCOMPLETE, Detokenizer
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.parser import AnswerParser
from llama_wizard.providers.reference.text.prompts import Prompt


class Answer:
    """Decodes one request's tokens as they come, and keeps its counts and log-probabilities."""

    def __init__(self, text: ModelText, prompt: Prompt) -> None:
        self.prompt = prompt
        self._text = text
        self._sampling = prompt.sampling
        self._echo = prompt.echo
        self._marks = prompt.markup.special_marks
        decode = partial(text.decode, keep=self._marks)
        self._detokenizer = Detokenizer(decode, prompt.tokens if prompt.continues_text else ())
        self._parser = AnswerParser(prompt.markup, self._sampling.stop)
        self._endings = {*self._sampling.stop_token_ids, *(() if self._sampling.ignore_eos else text.end_tokens)}
        self._scores = [self._prompt_score(prompt.tokens[0], None)] if prompt.scores_prompt else []
        self._generated = 0
        self._reasoned = 0
        self._logprob = 0.0

    def _token(
        self, token: int, logprob: float | None, alternatives: tuple[TokenScore, ...] = (), hidden: bool = False
    ) -> TokenScore:
        text = self._text.token_text(token)
        raw = self._text.token_bytes(token) if INCOMPLETE in text else None
        return TokenScore(token, text, logprob, alternatives, raw, hidden)

    def _describe(self, token: int, score: Score | None, hidden: bool) -> TokenScore:
        alternatives = tuple(self._token(*other) for other in score.alternatives) if score else ()
        return self._token(token, score.logprob if score else None, alternatives, hidden)

    def _prompt_score(self, token: int, score: Score | None) -> TokenScore:
        special = self._text.special_tokens.get(token)
        return self._describe(token, score, special is not None and special not in (self._echo or ""))

    @property
    def _may_stop(self) -> bool:
        return self._generated > (self._sampling.min_tokens or 0)

    def _take(self, token: int, score: Score | None) -> None:
        self._generated += 1
        if score:
            self._logprob += score.logprob
        if score and self._sampling.logprobs is not None:
            special = self._text.special_tokens.get(token)
            hidden = token in self._endings or (special is not None and special not in self._marks)
            self._scores.append(self._describe(token, score, hidden))
        if token not in self._endings:
            was_thinking = self._parser.is_thinking
            self._parser.push(self._detokenizer.push(token), self._may_stop)
            if was_thinking or self._parser.is_thinking:
                self._reasoned += 1

    def _finish(self) -> list[ToolCall]:
        self._parser.push(self._detokenizer.flush(), self._may_stop)
        return self._parser.finish(self._may_stop)

    def advance(self, output: Output) -> Chunk | None:
        """None while the prompt is still being read, or beams are still being searched."""
        for score in output.prompt_scores:
            self._scores.append(self._prompt_score(self.prompt.tokens[len(self._scores)], score))
        if not output.tokens and not output.finish_reason:
            return None
        runners_up = tuple(filter(None, map(self._runner_up, output.runners_up)))

        before = self._generated
        for index, token in enumerate(output.tokens):
            self._take(token, output.scores[index] if output.scores else None)
            if self._parser.stop_string:
                break
        calls = self._finish() if output.finish_reason or self._parser.stop_string else []
        reason: FinishReason | None = "stop" if self._parser.stop_string else output.finish_reason
        usage = Usage(len(self.prompt.tokens), self._generated, output.sequence.reused, self._reasoned)
        is_scored = self._sampling.logprobs is not None or self._sampling.searches_beams
        reasoning, content = self._parser.take()
        chunk = Chunk(
            text=(self._echo or "") + content,
            scores=tuple(self._scores),
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            usage=usage if reason else None,
            reasoning=reasoning,
            tool_calls=tuple(calls),
            token_count=self._generated - before,
            cumulative_logprob=self._logprob if reason and is_scored else None,
            runners_up=runners_up,
            stop_string=self._parser.stop_string,
        )
        self._echo = None
        self._scores = []
        return chunk

    def _runner_up(self, output: Output) -> Chunk | None:
        answer = Answer(self._text, self.prompt)
        answer._scores = list(self._scores)
        return answer.advance(output)
