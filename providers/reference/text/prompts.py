"""Checks a request against the model, and puts it in the engine's terms."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, cast

from llama_wizard.errors import BadInputError, ContextLengthError, OptionError
from llama_wizard.generation import TOKEN_ID_OPTIONS, Message, Request, Sampling
from llama_wizard.providers.reference.engine.logit_rules import Grammar, TextRules
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.text.model_text import ModelText, joined
from llama_wizard.providers.reference.text.splitters import Calling, Thinking

if TYPE_CHECKING:
    from llama_wizard.providers.reference.text.grammar import GrammarCompiler

_TRIAL_CHARACTERS = 2**17
# Beam search draws nothing, so it takes these only at the values that clients send to mean "off".
_IDLE_BESIDE_BEAMS = {"temperature": (0, 1), "top_p": (0, 1), "top_k": (-1, 0, 1), "min_p": (0,), "top_p_decay": (1,)}


@dataclass(frozen=True)
class Prompt:
    """A request that is ready to run."""

    tokens: list[int]
    sampling: Sampling  # with the model's defaults
    rules: TextRules
    echo: str | None  # the prompt's text, if the answer is to start with it
    continues_text: bool  # rather than starting a turn
    thinking: Thinking | None
    calling: Calling | None

    @property
    def scores_prompt(self) -> bool:
        return self.echo is not None and self.sampling.logprobs is not None


def _is_chat(request: Request) -> bool:
    return bool(request.prompt) and isinstance(request.prompt[0], Message)


class PromptReader:
    def __init__(self, text: ModelText, limits: Limits, vocab_size: int) -> None:
        self._text, self._limits, self._vocab_size = text, limits, vocab_size

    def check_ids(self, tokens: Collection[int], option: str) -> None:
        if not all(isinstance(token, Integral) for token in tokens):
            raise OptionError(
                option, f"{option} mixes kinds.", "Give a text, a list of messages or a list of token ids."
            )
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocab_size:
                fix = f"This model's ids run from 0 to {self._vocab_size - 1}."
                raise OptionError(option, f"{option} has token id {token}.", fix)

    def _as_text(self, request: Request) -> tuple[str | None, bool]:
        """The prompt's text, unless it is token ids, and whether a template wrote it."""
        template = self._text.template(bool(request.tools)) if _is_chat(request) else None
        messages = cast(Sequence[Message], request.prompt)
        if template:
            return template.render(messages, request.tools, request.template_options), True
        for option, given in (("tools", request.tools), ("chat_template_kwargs", request.template_options)):
            if given:
                raise OptionError(option, f"{option} takes a chat, and a model with a chat template.", "Leave it out.")
        if _is_chat(request):
            return joined(messages), False
        return request.prompt if isinstance(request.prompt, str) else None, False

    def tokenize(self, request: Request, add_special_tokens: bool) -> list[int]:
        text, is_templated = self._as_text(request)
        if text is None:
            return list(cast(Sequence[int], request.prompt))
        return self._text.encode(text, add_special_tokens and not is_templated)  # a template writes its own

    def _too_long(self, count: str, max_tokens: int | None) -> ContextLengthError:
        asked = f" and max_tokens is {max_tokens}" if max_tokens else ""
        return ContextLengthError(
            f"The prompt has {count} token{'s' * (count != '1')}{asked}, but prompt and answer must fit in "
            f"{self._limits.max_seq_len} (max_seq_len).",
            f"Shorten the prompt, {'lower max_tokens, ' if max_tokens else ''}or raise max_seq_len.",
        )

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Megabytes take seconds to tokenize, so a text whose start is already too long is refused by that."""
        trial = max(_TRIAL_CHARACTERS, 16 * self._limits.max_seq_len)
        if len(text) > 2 * trial and (count := len(self._text.encode(text[:trial]))) > 2 * self._limits.max_seq_len:
            raise self._too_long(f"over {count}", None)
        return self._text.encode(text, add_special_tokens)

    def _settle(self, sampling: Sampling, prompt_length: int) -> Sampling:
        room, slots = self._limits.max_seq_len - prompt_length, self._limits.max_batch_size
        if (1 if sampling.max_tokens is None else sampling.max_tokens) > room:
            raise self._too_long(str(prompt_length), sampling.max_tokens)
        for option in TOKEN_ID_OPTIONS:
            self.check_ids(getattr(sampling, option) or (), option)
        if (sampling.beam_width or 1) > slots:
            problem = f"beam_width is {sampling.beam_width}, but each beam takes a place in a batch of {slots}."
            raise OptionError("beam_width", problem, "Lower it, or raise max_batch_size.")
        for option, idle in _IDLE_BESIDE_BEAMS.items() if sampling.searches_beams else ():
            if getattr(sampling, option) not in (None, *idle):
                raise OptionError(option, f"Beam search does not sample, so it can't use {option}.", "Leave it out.")
        return sampling.over(replace(self._text.defaults, max_tokens=room))

    def _banned(self, words: Sequence[str]) -> list[list[int]]:
        """A word is other tokens after a space."""
        spellings = {spelling for word in words for spelling in (word, word.lstrip() or word, f" {word.lstrip()}")}
        banned = (self._text.encode(spelling, add_special_tokens=False) for spelling in spellings)
        return [tokens for tokens in banned if tokens and max(tokens) < self._vocab_size]

    def _stop_test(self, sampling: Sampling, thinking: Thinking | None) -> Callable[[list[int]], bool]:
        def reaches_stop(generated: list[int]) -> bool:
            text = self._text.decode(generated[sampling.min_tokens or 0 :], marks)
            if thinking and (thinking.has_begun or text.lstrip().startswith(thinking.opener)):
                text = text.partition(thinking.closer)[2].lstrip()
            return any(stop in text for stop in sampling.stop)

        marks = (thinking.opener, thinking.closer) if thinking else ()
        return reaches_stop

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        from llama_wizard.providers.reference.text.grammar import GrammarCompiler

        return GrammarCompiler(self._text, self._vocab_size)

    def _grammar(self, request: Request, thinking: Thinking | None, calling: Calling | None) -> Grammar | None:
        if request.tool_choice == "required" and not calling:
            raise OptionError("tool_choice", "tool_choice requires a call, but there are no tools.", "Give some.")
        if request.json_schema is None and request.tool_choice == "auto" and not any(t.strict for t in request.tools):
            return None
        for option in ("ignore_eos", "min_tokens"):
            if getattr(request.sampling, option):
                problem = f"{option} can't be combined with a schema, which decides where the answer ends."
                raise OptionError(option, problem, "Leave it out.")
        return self._grammars.compile(request, thinking, calling)

    def read(self, request: Request) -> Prompt:
        text, is_templated = self._as_text(request)
        tokens = list(cast(Sequence[int], request.prompt)) if text is None else self._encode(text, not is_templated)
        if not tokens:
            raise BadInputError("The prompt is empty.", "Give the model some text.")
        sampling = self._settle(request.sampling, len(tokens))
        self.check_ids(tokens, "prompt")

        thinking = calling = echo = None
        if is_templated and (template := self._text.template(bool(request.tools))):
            thinking = template.thinking(text or "")
            if names := frozenset(tool.name for tool in request.tools):
                calling = Calling(template.tool_format, names, request.parallel_tool_calls)
        if request.echo:
            echo = request.prompt if isinstance(request.prompt, str) else self._text.decode(tokens)
        stop_test = self._stop_test(sampling, thinking) if sampling.stop else None
        rules = TextRules(self._banned(sampling.bad_words), self._grammar(request, thinking, calling), stop_test)
        return Prompt(tokens, sampling, rules, echo, not is_templated, thinking, calling)
