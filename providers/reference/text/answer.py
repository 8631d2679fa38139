"""One request's answer: the engine's outputs, turned into chunks of text."""

from dataclasses import replace
from functools import partial

from llama_wizard.generation import Chunk, FinishReason, TokenScore, ToolCall, Usage
from llama_wizard.providers.reference.engine.continuation import Output
from llama_wizard.providers.reference.engine.sampler import Score
from llama_wizard.providers.reference.text.detokenizer import INCOMPLETE, Detokenizer, StopFilter
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.prompts import Prompt
from llama_wizard.providers.reference.text.splitters import CallCollector, ReasoningSplitter


class Answer:
    """Decodes tokens, sets reasoning aside, cuts at a stop string and gathers tool calls, in that order."""

    def __init__(self, text: ModelText, prompt: Prompt) -> None:
        self.prompt = prompt
        self._text, self._sampling, self._echo = text, prompt.sampling, prompt.echo
        thinking, calling = prompt.thinking, prompt.calling
        self._marks = {
            *((thinking.opener, thinking.closer) if thinking else ()),
            *(calling.format.marks if calling else ()),
        }
        decode = partial(text.decode, keep=self._marks)
        self._detokenizer = Detokenizer(decode, prompt.tokens if prompt.continues_text else ())
        self._splitter = ReasoningSplitter(thinking) if thinking else None
        self._stops = StopFilter(self._sampling.stop)
        self._collector = CallCollector(calling) if calling else None
        self._endings = {*self._sampling.stop_token_ids, *(() if self._sampling.ignore_eos else text.end_tokens)}
        self._content = self._reasoning = ""
        self._scores = [self._prompt_score(prompt.tokens[0], None)] if prompt.scores_prompt else []
        self._generated = self._reasoned = 0
        self._logprob = 0.0

    def _token(self, token: int, logprob: float | None) -> TokenScore:
        text = self._text.token_text(token)
        return TokenScore(token, text, logprob, raw=self._text.token_bytes(token) if INCOMPLETE in text else None)

    def _describe(self, token: int, score: Score | None, hidden: bool) -> TokenScore:
        alternatives = tuple(self._token(*other) for other in score.alternatives) if score else ()
        return replace(self._token(token, score.logprob if score else None), alternatives=alternatives, hidden=hidden)

    def _prompt_score(self, token: int, score: Score | None) -> TokenScore:
        special = self._text.special_tokens.get(token)
        return self._describe(token, score, special is not None and special not in (self._echo or ""))

    def _add(self, reasoning: str, content: str) -> None:
        self._reasoning += reasoning
        if self._generated > (self._sampling.min_tokens or 0):
            content = self._stops.push(content)
        self._add_content(content)

    def _add_content(self, content: str) -> None:
        self._content += self._collector.push(content) if self._collector else content

    def _split(self, text: str) -> tuple[str, str]:
        return self._splitter.push(text) if self._splitter else ("", text)

    def _take(self, token: int, score: Score | None) -> None:
        self._generated += 1
        if score:
            self._logprob += score.logprob
        if score and self._sampling.logprobs is not None:
            special = self._text.special_tokens.get(token)
            hidden = token in self._endings or (special is not None and special not in self._marks)
            self._scores.append(self._describe(token, score, hidden))
        if token not in self._endings:
            was_thinking = self._splitter and self._splitter.is_thinking
            self._add(*self._split(self._detokenizer.push(token)))
            self._reasoned += bool(was_thinking or (self._splitter and self._splitter.is_thinking))

    def _flush(self) -> list[ToolCall]:
        if not self._stops.stopped:
            self._add(*self._split(self._detokenizer.flush()))
        if self._splitter and not self._stops.stopped:
            self._add(*self._splitter.flush())
        self._add_content(self._stops.flush())
        content, calls = self._collector.flush() if self._collector else ("", [])
        if content:  # special tokens were kept only to find calls by
            for mark in self._marks.intersection(self._text.special_tokens.values()):
                content = content.replace(mark, "")
        self._content += content
        return calls

    def advance(self, output: Output) -> Chunk | None:
        """None while the prompt is still being read, or beams are still being searched."""
        for score in output.prompt_scores:
            self._scores.append(self._prompt_score(self.prompt.tokens[len(self._scores)], score))
        if not output.tokens and not output.finish_reason:
            return None
        runners_up = tuple(filter(None, map(self._runner_up, output.runners_up))) if output.runners_up else ()

        before = self._generated
        for index, token in enumerate(output.tokens):
            self._take(token, output.scores[index] if output.scores else None)
            if self._stops.stopped:
                break
        calls = self._flush() if output.finish_reason or self._stops.stopped else []
        reason: FinishReason | None = "stop" if self._stops.stopped else output.finish_reason
        is_scored = self._sampling.logprobs is not None or self._sampling.searches_beams
        chunk = Chunk(
            (self._echo or "") + self._content,
            tuple(self._scores),
            "tool_calls" if calls and reason == "stop" else reason,
            Usage(len(self.prompt.tokens), self._generated, output.sequence.reused, self._reasoned) if reason else None,
            self._reasoning,
            tuple(calls),
            self._generated - before,
            self._logprob if reason and is_scored else None,
            runners_up,
        )
        self._echo, self._content, self._reasoning, self._scores = None, "", "", []
        return chunk

    def _runner_up(self, output: Output) -> Chunk | None:
        answer = Answer(self._text, self.prompt)
        answer._scores = list(self._scores)
        return answer.advance(output)
