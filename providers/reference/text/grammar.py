"""Holds an answer to a JSON Schema or to tool calls while it is decoded, with llguidance."""

import json
import re
import threading
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from llama_wizard.errors import BadInputError, OptionError
from llama_wizard.generation import Json, Request
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.schemas import arguments_schema, closed
from llama_wizard.providers.reference.text.splitters import Calling, Thinking

_JSON_STYLE = {
    # Given free white space, a model that would rather write something else fills its whole answer with it.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # Otherwise a model that starts to escape an accented letter must finish it as a control character.
    "json_allow_general_unicode_escapes": True,
}
_ANY_TEXT = "/(?s:.*)/"
_CALL_ID = "/[A-Za-z0-9]{9}/"


def _json_rule(schema: Json) -> str:
    return "%json " + json.dumps(closed(schema) | {"x-guidance": _JSON_STYLE})


class _Lark:
    """Writes a grammar in llguidance's dialect of Lark."""

    def __init__(self, special: dict[str, int]) -> None:
        self._special = special  # the marks that are special tokens, which no text can spell
        self._rules: list[str] = []

    def _rule(self, body: str, attribute: str = "") -> str:
        self._rules.append(f"{(name := f'rule_{len(self._rules)}')}{attribute}: {body}")
        return name

    def _literal(self, text: str, marks: Sequence[str]) -> str:
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, marks))})", text))
        return " ".join(f"<[{self._special[part]}]>" if part in self._special else json.dumps(part) for part in parts)

    def _text_through(self, mark: str) -> str:
        if mark not in self._special:
            return self._rule(f"{_ANY_TEXT} {json.dumps(mark)}", "[lazy]")
        spelled = re.escape(mark).replace("/", r"\/")
        self._rules.append(f"{(name := f'TEXT_{len(self._rules)}')}: {_ANY_TEXT} & ~/(?s:.*){spelled}(?s:.*)/")
        return f"{name}? <[{self._special[mark]}]>"

    def _calls(self, request: Request, calling: Calling) -> str:
        """All that follows the opening mark."""
        format = calling.format

        def literal(text: str) -> str:
            return self._literal(text, format.marks)

        # A model that was taught to give its calls ids would be thrown off by having to leave them out.
        early_id = f"({literal(format.id_mark)} {_CALL_ID})?" if format.id_mark in self._special else ""
        late_id = " ".join(("(", literal(', "id": "'), _CALL_ID, literal('"'), ")?")) if format.has_id_field else ""
        before_name, _, after_name = format.head.partition("NAME")
        options = []
        for tool in request.tools:
            schema = arguments_schema(tool) if tool.strict or request.tool_choice == "required" else {"type": "object"}
            head = f"{literal(before_name + tool.name)} {early_id} {literal(after_name)}"
            options.append(f"{head} {self._rule(_json_rule(schema))}")
        call = self._rule(f"({' | '.join(options)}) {late_id} {literal(format.tail)}")
        more = f"({literal(format.between)} {call})*" if calling.parallel and format.between else ""
        return self._rule(
            f'" "? {literal(format.start.removeprefix(format.opener))} {call} {more} {literal(format.end)}'
        )

    def _answers(self, request: Request, calling: Calling | None) -> list[str]:
        # Some tokenizers start every answer with a space, which decoding drops.
        answers = [] if request.json_schema is None else [f'" "? {self._rule(_json_rule(request.json_schema))}']
        if not calling:
            return answers
        format, calls = calling.format, self._calls(request, calling)
        opener = self._literal(format.opener, format.marks)
        only_calls = f"({opener})? {calls}" if format.may_be_unmarked else f"{opener} {calls}"
        if request.tool_choice == "required":
            return [only_calls]
        if answers:
            return [*answers, only_calls]
        if format.may_be_unmarked:
            return [r"/\s*[^{\s](?s:.*)/", only_calls]
        return [_ANY_TEXT, f"{self._text_through(format.opener)} {calls}"]

    def write(self, request: Request, thinking: Thinking | None, calling: Calling | None) -> str:
        thought = ""
        if thinking:
            thought = rf"{self._text_through(thinking.closer)} /\n{{1,2}}/?"
            if not thinking.has_begun:
                thought = f"({self._literal(thinking.opener, [thinking.opener])} {thought})?"
        answers = " | ".join(self._answers(request, calling))
        return "\n".join([f"start: {thought} ({answers})", *self._rules])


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
    def __init__(self, text: ModelText, vocab_size: int) -> None:
        self._text, self._vocab_size = text, vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._indexing = threading.Lock()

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

    def compile(self, request: Request, thinking: Thinking | None, calling: Calling | None) -> Matcher:
        option = "tools" if calling else "response_format"
        tokenizer = self._indexed_tokenizer(option)
        marks = [*((thinking.opener, thinking.closer) if thinking else ()), *(calling.format.marks if calling else ())]
        ids = {mark: self._text.tokenizer.token_to_id(mark) for mark in marks}
        special = {mark: id for mark, id in ids.items() if id is not None and tokenizer.is_special_token(id)}
        grammar = LLMatcher.grammar_from_lark(_Lark(special).write(request, thinking, calling))
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            reason = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])
            raise OptionError(option, f"The schema in {option} can't be enforced: {reason}.", "Correct or simplify it.")
        return Matcher(matcher, self._vocab_size)
