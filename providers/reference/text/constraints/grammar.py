"""Compiles a request's grammar with llguidance, and masks the tokens that don't fit it."""

import re
import threading
from dataclasses import replace

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from llama_wizard.errors import BadInputError, OptionError
from llama_wizard.generation import Request
from llama_wizard.providers.reference.text import limits
from llama_wizard.providers.reference.text.calls.reading import Calling
from llama_wizard.providers.reference.text.constraints.answers import answer_grammar
from llama_wizard.providers.reference.text.constraints.lark import TooLargeError
from llama_wizard.providers.reference.text.constraints.trial import is_safe_to_compile
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.reasoning import Thinking
from llama_wizard.providers.reference.text.recent import Recent
from llama_wizard.providers.reference.text.unicode import well_formed_json


def _reason(error: str) -> str:
    """llguidance's message, without the place in our grammar and the listing of it."""
    message = re.split(r"\n *\d+ \||<backtrace>", error)[0]
    message = " ".join(re.sub(r"^at \d+\(\d+\): ", "", message).split()).rstrip(".")
    return message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}"


class Matcher:
    """One answer's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise BadInputError(f"The answer could not be held to its schema: {reason}.", "Simplify the schema.")

    def allowed(self) -> npt.NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocab_size)


class GrammarCompiler:
    """Makes the matcher for a request, for one model."""

    def __init__(self, text: ModelText, vocab_size: int) -> None:
        self._text, self._vocab_size = text, vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._indexing = threading.Lock()
        self._recent: Recent[Matcher] = Recent()

    def _indexed_tokenizer(self, option: str) -> LLTokenizer:
        """Indexing a vocabulary takes up to a second, so it is done once."""
        text = self._text
        size = max(self._vocab_size, text.tokenizer.get_vocab_size())
        with self._indexing:
            try:
                if not text.end_tokens:
                    raise ValueError("it has no end token")
                self._tokenizer = self._tokenizer or LLTokenizer(text.tokenizer.to_str(), size, sorted(text.end_tokens))
            except ValueError as error:
                problem = f"This model's answers can't be held to a schema: {error}."
                raise OptionError(option, problem, f"Leave out {option}.") from error
            return self._tokenizer

    def _compile(self, request: Request, thinking: Thinking | None, calling: Calling | None) -> Matcher:
        option = "tools" if calling else "response_format"
        limits.check_enforced(request)
        request = replace(
            request,
            json_schema=well_formed_json(request.json_schema),
            tools=[replace(tool, parameters=well_formed_json(tool.parameters)) for tool in request.tools],
        )
        tokenizer = self._indexed_tokenizer(option)
        written = " ".join(part.fixed_text for part in (thinking, calling and calling.format) if part)
        added = self._text.added_tokens.items()
        special = {mark: id for mark, id in added if mark in written and tokenizer.is_special_token(id)}
        too_complex = OptionError(option, f"The schema in {option} is too complex to enforce.", "Simplify it.")
        try:
            lark = answer_grammar(request, thinking, calling, special)
        except (TooLargeError, RecursionError) as error:
            raise too_complex from error
        if not is_safe_to_compile(lark):
            raise too_complex
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first mask is often the slowest, and here it stalls no other stream
        if matcher.is_error():
            problem = f"The schema in {option} can't be enforced: {_reason(matcher.get_error())}."
            raise OptionError(option, problem, "Correct or simplify it.")
        return Matcher(matcher, self._vocab_size)

    def compile(self, request: Request, thinking: Thinking | None, calling: Calling | None) -> Matcher:
        inputs = (request.json_schema, request.tools, request.tool_choice, thinking, calling)
        return self._recent.get(inputs, lambda: self._compile(request, thinking, calling)).copy()
