"""Checks a request against the model, and puts it in the engine's terms."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, cast

from llama_wizard.errors import BadInputError, ContextLengthError, OptionError
from llama_wizard.generation import TOKEN_ID_OPTIONS, Message, Request, Sampling
from llama_wizard.providers.reference.engine.logit_rules import Grammar, TextRules
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.text.calls.reading import Calling
from llama_wizard.providers.reference.text.chat.options import THINKING_OPTIONS
from llama_wizard.providers.reference.text.chat.template import RenderedChat
from llama_wizard.providers.reference.text.limits import (
    MOST_BAD_WORD_CHARACTERS,
    MOST_DECODED_CHARACTERS,
    MOST_DECODED_TOKENS,
    MOST_TOKENIZED,
    check_json,
)
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.parser import Markup
from llama_wizard.providers.reference.text.recent import Recent
from llama_wizard.providers.reference.text.splitters import reasoning_splitter
from llama_wizard.providers.reference.text.unicode import well_formed
from llama_wizard.providers.reference.text.windows import WINDOW

if TYPE_CHECKING:
    from llama_wizard.providers.reference.text.constraints.grammar import GrammarCompiler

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
    markup: Markup

    @property
    def scores_prompt(self) -> bool:
        return self.echo is not None and self.sampling.logprobs is not None


@dataclass(frozen=True)
class _Tokenized:
    """The part of a prompt that does not depend on how the answer is sampled."""

    tokens: list[int]
    chat: RenderedChat | None  # None unless a template wrote the prompt
    markup: Markup


def _is_chat(request: Request) -> bool:
    return len(request.prompt) > 0 and isinstance(request.prompt[0], Message)


def _joined(messages: Sequence[Message]) -> str:
    """A base model has no template: it continues the messages' text, joined as it is."""
    return "".join(message.content + ("\n\n" if message.role == "system" else "") for message in messages)


def _check_continuable(request: Request) -> None:
    last = request.prompt[-1] if _is_chat(request) else None
    if not isinstance(last, Message) or last.role != "assistant" or last.tool_calls:
        problem = "continue_final_message needs a chat that ends with the assistant's text."
        raise OptionError("continue_final_message", problem, "End it so, or leave the option out.")


def _is_constrained(request: Request) -> bool:
    is_forced = request.tool_choice == "required"
    return request.json_schema is not None or is_forced or any(tool.strict for tool in request.tools)


class PromptReader:
    """Turns requests into prompts for one model. Work that a request's choices share is done once."""

    def __init__(self, text: ModelText, limits: Limits, vocab_size: int) -> None:
        self._text = text
        self._limits = limits
        self._vocab_size = vocab_size
        self._recent_prompts: Recent[_Tokenized] = Recent()
        self._recent_bans: Recent[list[list[int]]] = Recent()

    def check_ids(self, tokens: Collection[int], option: str) -> None:
        if not all(issubclass(kind, Integral) for kind in set(map(type, tokens))):
            problem = f"{option} holds something other than token ids."
            raise OptionError(option, problem, "Give a text, a list of messages or a list of token ids.")
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocab_size:
                fix = f"This model's ids run from 0 to {self._vocab_size - 1}."
                raise OptionError(option, f"{option} has token id {token}.", fix)

    def _render(self, request: Request) -> RenderedChat | None:
        """None unless the prompt is a chat and the model has a template."""
        check_json(request.json_schema, "response_format")
        check_json([tool.parameters for tool in request.tools], "tools")
        check_json(request.template_options, "chat_template_kwargs")
        if request.continue_final_message:
            _check_continuable(request)
        if _is_chat(request) and (template := self._text.template(bool(request.tools))):
            messages = cast(Sequence[Message], request.prompt)
            return template.render(messages, request.tools, request.template_options, request.continue_final_message)
        settings = request.template_options.keys() - THINKING_OPTIONS
        for option, given in (("tools", request.tools), ("chat_template_kwargs", settings)):
            if given:
                raise OptionError(option, f"{option} needs a chat, and a model with a chat template.", "Leave it out.")
        return None

    def _encode(
        self, request: Request, chat: RenderedChat | None, add_special_tokens: bool, enough: int | None = None
    ) -> list[int]:
        if chat:
            return self._text.encode(chat.text, False, enough)  # a template writes its own special tokens
        text = _joined(cast(Sequence[Message], request.prompt)) if _is_chat(request) else request.prompt
        if isinstance(text, str):
            return self._text.encode(text, add_special_tokens, enough)
        return list(cast(Sequence[int], text))

    def _with_whole_chat(self, request: Request) -> Request:
        if not _is_chat(request):
            return request
        return replace(request, prompt=self._text.whole_chat(cast(Sequence[Message], request.prompt)))

    def tokenize(self, request: Request, add_special_tokens: bool) -> list[int]:
        request = self._with_whole_chat(request)
        most = max(MOST_TOKENIZED, self._limits.max_seq_len)
        tokens = self._encode(request, self._render(request), add_special_tokens, enough=most)
        if len(tokens) > most:
            raise BadInputError(f"The text has over {most:,} tokens.", "Tokenize it in parts.")
        return tokens

    def detokenize(self, tokens: Sequence[int]) -> str:
        if len(tokens) > (most := max(MOST_DECODED_TOKENS, self._limits.max_seq_len)):
            raise OptionError("tokens", f"tokens has over {most:,} ids.", "Send them in parts.")
        self.check_ids(tokens, "tokens")
        length = sum(len(self._text.token_text(token)) * count for token, count in Counter(tokens).items())
        if length > MOST_DECODED_CHARACTERS:
            problem = f"tokens would decode to over {MOST_DECODED_CHARACTERS:,} characters."
            raise OptionError("tokens", problem, "Send them in parts.")
        # The batch form releases the interpreter's lock.
        return str(self._text.tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)[0])

    def _markup(self, request: Request, chat: RenderedChat) -> Markup:
        calling = None
        if request.tools and (template := self._text.template(for_tools=True)):
            schemas = {tool.name: tool.parameters or {} for tool in request.tools}
            calling = Calling(template.tool_style.format, schemas, request.parallel_tool_calls)
        parts = (chat.thinking, chat.content_marks, calling and calling.format)
        written = " ".join(part.fixed_text for part in parts if part)
        special = frozenset(mark for mark in self._text.special_tokens.values() if mark in written)
        return Markup(chat.thinking, chat.content_marks, calling, special)

    def _tokenized(self, request: Request) -> _Tokenized:
        request = self._with_whole_chat(request)
        chat = self._render(request)
        longest = self._limits.max_seq_len
        tokens = self._encode(request, chat, add_special_tokens=True, enough=longest)
        if not tokens:
            raise BadInputError("The prompt is empty.", "Give the model some text.")
        if len(tokens) > longest:
            # A long text is tokenized only until it is known not to fit.
            is_partial = len(chat.text if chat else request.prompt) > WINDOW or (not chat and _is_chat(request))
            raise self._too_long(f"{'at least ' if is_partial else ''}{len(tokens)}")
        self.check_ids(tokens, "prompt")
        return _Tokenized(tokens, chat, self._markup(request, chat) if chat else Markup())

    def _too_long(self, count: str) -> ContextLengthError:
        return ContextLengthError(
            f"This model's maximum context length is {self._limits.max_seq_len} tokens (max_seq_len), "
            f"and the prompt has {count} tokens, which leaves no room for an answer.",
            "Shorten the prompt, or raise max_seq_len.",
        )

    def _check_sampling(self, sampling: Sampling) -> None:
        for option in TOKEN_ID_OPTIONS:
            self.check_ids(getattr(sampling, option) or (), option)
        if (sampling.beam_width or 1) > (slots := self._limits.max_batch_size):
            problem = f"beam_width is {sampling.beam_width}, but each beam takes a place in a batch of {slots}."
            raise OptionError("beam_width", problem, "Lower it, or raise max_batch_size.")
        for option, idle in _IDLE_BESIDE_BEAMS.items() if sampling.searches_beams else ():
            if getattr(sampling, option) not in (None, *idle):
                raise OptionError(option, f"Beam search does not sample, so it can't use {option}.", "Leave it out.")

    def _complete_sampling(self, request: Request, prompt: _Tokenized) -> Sampling:
        """With the model's defaults and its own ways to stop, and `max_tokens` lowered to what the context holds."""
        sampling = request.sampling
        self._check_sampling(sampling)
        room = self._limits.max_seq_len - len(prompt.tokens)
        if room == 0 and sampling.max_tokens != 0:
            raise self._too_long(str(len(prompt.tokens)))
        stop = [well_formed(text) for text in sampling.stop]
        stop_token_ids = list(sampling.stop_token_ids)
        if not sampling.ignore_eos and not _is_constrained(request):
            stop += self._text.stop_strings
        calling = prompt.markup.calling
        if not sampling.ignore_eos and calling and calling.format.stop_token in self._text.added_tokens:
            stop_token_ids.append(self._text.added_tokens[calling.format.stop_token])
        usual = max(self._text.defaults.max_tokens or room, sampling.min_tokens or 0)
        max_tokens = min(usual if sampling.max_tokens is None else sampling.max_tokens, room)
        sampling = replace(sampling, max_tokens=max_tokens, stop=tuple(stop), stop_token_ids=tuple(stop_token_ids))
        return sampling.over(self._text.defaults)

    def _banned(self, words: Sequence[str]) -> list[list[int]]:
        if sum(map(len, words)) > MOST_BAD_WORD_CHARACTERS:
            raise OptionError(
                "bad_words", f"bad_words has over {MOST_BAD_WORD_CHARACTERS:,} characters.", "Send fewer."
            )
        # A word tokenizes differently after a space, so both forms are banned.
        spellings = {spelling for word in words for spelling in (word, word.lstrip() or word, f" {word.lstrip()}")}
        banned = (self._text.encode(spelling, add_special_tokens=False) for spelling in spellings)
        return [tokens for tokens in banned if tokens and max(tokens) < self._vocab_size]

    def _stop_test(self, sampling: Sampling, markup: Markup) -> Callable[[list[int]], bool]:
        def reaches_stop(generated: list[int]) -> bool:
            generated = generated[sampling.min_tokens or 0 :]
            # This runs for every beam at every step. A new stop string can only be near the end, so look there first.
            end = self._text.decode(generated[-reach:], markup.special_marks)
            if not any(stop in end for stop in sampling.stop):
                return False
            text = self._text.decode(generated, markup.special_marks)
            if markup.thinking:
                _, text = reasoning_splitter(markup.thinking).push(text)
            return any(stop in text for stop in sampling.stop)

        reach = max(len(stop.encode()) for stop in sampling.stop) + 4  # in tokens: each has a byte or more
        return reaches_stop

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        # Most requests need no grammar, and so need not wait for llguidance to be imported.
        from llama_wizard.providers.reference.text.constraints.grammar import GrammarCompiler

        return GrammarCompiler(self._text, self._vocab_size)

    def _grammar(self, request: Request, prompt: _Tokenized) -> Grammar | None:
        if not _is_constrained(request):
            return None
        if request.tool_choice == "required" and not prompt.markup.calling:
            raise OptionError("tool_choice", "tool_choice requires a call, but there are no tools.", "Give some.")
        conflicts = {
            "ignore_eos": request.sampling.ignore_eos,
            "min_tokens": request.sampling.min_tokens,
            "continue_final_message": request.continue_final_message,
        }
        for option, is_given in conflicts.items():
            if is_given:
                problem = f"{option} can't be combined with a schema, which decides how the answer starts and ends."
                raise OptionError(option, problem, "Leave it out.")
        thinking = prompt.markup.thinking if prompt.chat and prompt.chat.expects_thinking else None
        return self._grammars.compile(request, thinking, prompt.markup.calling)

    def read(self, request: Request) -> Prompt:
        inputs = (replace(request, sampling=Sampling()), date.today())  # a template may write the date
        prompt = self._recent_prompts.get(inputs, lambda: self._tokenized(request))
        sampling = self._complete_sampling(request, prompt)
        rules = TextRules(
            self._recent_bans.get(sampling.bad_words, lambda: self._banned(sampling.bad_words)),
            self._grammar(request, prompt),
            self._stop_test(sampling, prompt.markup) if sampling.stop else None,
        )
        echo = None
        if request.echo:
            echo = well_formed(request.prompt) if isinstance(request.prompt, str) else self._text.decode(prompt.tokens)
        continues_text = prompt.chat is None or request.continue_final_message
        return Prompt(list(prompt.tokens), sampling, rules, echo, continues_text, prompt.markup)
