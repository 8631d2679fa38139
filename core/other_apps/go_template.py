"""Translates an Ollama TEMPLATE, written in Go's text/template, into a Jinja chat template.

Go's fields become the keys that Jinja templates get: `.Function.Name` is `["function"]["name"]`.
"""

import ast
import json
import re
from dataclasses import dataclass, field

from llama_wizard.text_files import bundled_template

_STRING = r'"(?:\\.|[^"\\\n])*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{(-\s)?(/\*.*?\*/|(?:{_STRING}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|:=|\)[.\w]*|[-$.\w]+|\S")
_WHITESPACE = " \t\r\n"
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OCCASIONAL = re.compile(r"tool|think|suffix", re.IGNORECASE)
_LONGEST = 2**16  # characters


class UntranslatableError(Exception):
    """The argument names what the template has and we lack."""


@dataclass(frozen=True)
class Translation:
    """A Jinja template, and the fixed text that it writes in a chat with no tools and no reasoning."""

    jinja: str
    plain_text: str


@dataclass
class _Block:
    keyword: str
    dot: str  # the Jinja expression for "."
    is_occasional: bool = False
    variables: dict[str, str] = field(default_factory=dict)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _fields(path: str) -> str:
    """Of a path such as .ToolCalls or .Function.Name."""
    names = (re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in path.split(".") if name)
    return "".join(f"[{_literal(name)}]" for name in names)


def _collection(value: str) -> str:
    """In Ollama the type of a tool's parameter is a list, even when the schema gives one name."""
    return f"([{value}] if {value} is string else {value})" if value.endswith('["type"]') else value


def _is_occasional(condition: list[str]) -> bool:
    """Whether the text under a condition is no part of a plain chat."""
    return any(map(_OCCASIONAL.search, condition)) and not ("or" in condition[:2] and ".System" in condition)


def _printf(form: str, values: list[str]) -> str:
    if not re.fullmatch(r'"(?:[^%]|%[svd%])*"', form):
        raise UntranslatableError(f"the printf format {form:.40}")
    as_strings = re.sub(r"%([vd%])", lambda verb: "%%" if verb[1] == "%" else "%s", form)
    return f"({as_strings}|format({', '.join(f'show({value})' for value in values)}))"


def _call(name: str, arguments: list[str]) -> str:
    match name, arguments:
        case (("and" | "or"), [_, *_]):
            return f"({f' {name} '.join(arguments)})"
        case "not", [value]:
            return f"(not {value})"
        case "eq", [value, *others] if others:
            return f"({value} in [{', '.join(others)}])"
        case _, [left, right] if name in _COMPARISONS:
            return f"({left} {_COMPARISONS[name]} {right})"
        case "len", [value]:
            return f"({_collection(value)}|length)"
        case "index", [value, *keys]:
            return _collection(value) + "".join(f"[{key}]" for key in keys)
        case "slice", [value, *bounds] if len(bounds) <= 2:
            return f"{value}[{':'.join([*bounds, '', ''][:2])}]"
        case "json", [value]:
            return f"as_json({value})"
        case "print", [_, *_]:
            return f"({' ~ '.join(f'show({value})' for value in arguments)})"
        case "printf", [form, *values]:
            return _printf(form, values)
        case "currentDate", _:
            return 'strftime_now("%Y-%m-%d")'
        case "toTypeScriptType", [value]:
            return f"typescript_type({value})"
    raise UntranslatableError(f"its use of {name!r:.40}")


class _Translator:
    """Takes a template's texts and actions in order."""

    def __init__(self, is_by_turn: bool) -> None:
        self._is_by_turn = is_by_turn
        self._blocks = [_Block("", "root", variables={"$": "root"})]
        self._count = 0
        self.has_response = False
        self.output: list[str] = []
        self.plain_text: list[str] = []

    def _new_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _variable(self, name: str) -> str:
        for block in reversed(self._blocks):
            if name in block.variables:
                return block.variables[name]
        raise UntranslatableError(f"the undefined variable {name:.40}")

    def _operand(self, tokens: list[str]) -> str:
        token = tokens.pop(0)
        if token == "(":
            inner = self._pipeline(tokens)
            return inner + _fields(tokens.pop(0)[1:])
        if token[0] in '"`' and len(token) > 1:
            return _literal(token[1:-1] if token[0] == "`" else ast.literal_eval(token))
        if token[0] in ".$":
            name, _, path = token.partition(".")
            return (self._variable(name) if name else self._blocks[-1].dot) + _fields(path)
        if re.fullmatch(r"-?\d+", token):
            return f"({int(token)})"
        return _CONSTANTS.get(token) or _call(token, [])

    def _pipeline(self, tokens: list[str]) -> str:
        """Takes tokens up to a closing parenthesis. A command's result is the last argument of the next."""
        piped: list[str] = []
        while True:
            function = tokens.pop(0) if tokens[0].isidentifier() and tokens[0] not in _CONSTANTS else None
            arguments = []
            while tokens and tokens[0][0] not in "|)":
                arguments.append(self._operand(tokens))
            arguments += piped
            if not function and len(arguments) != 1:
                raise UntranslatableError("a call of a method")
            piped = [_call(function, arguments) if function else arguments[0]]
            if tokens[:1] != ["|"]:
                return piped[0]
            tokens.pop(0)

    def _expression(self, tokens: list[str]) -> str:
        expression = self._pipeline(tokens)
        if tokens:
            raise UntranslatableError("an unmatched parenthesis")
        return expression

    def _write(self, expression: str) -> None:
        written = f"{{{{ {expression} }}}}"
        # The last turn of a template without .Messages stops where the answer goes.
        is_cut = self._is_by_turn and self.has_response
        self.output.append(f"{{% if not root.is_last %}}{written}{{% endif %}}" if is_cut else written)

    def text(self, text: str) -> None:
        if text:
            self._write(_literal(text))
            if not any(block.is_occasional for block in self._blocks):
                self.plain_text.append(text)

    def _set(self, name: str, expression: str, is_new: bool) -> str:
        """Variables live in a namespace, since a loop in Jinja can't change a plain one."""
        if is_new:
            self._blocks[-1].variables[name] = f"state.{self._new_name()}"
        self.output.append(f"{{% set {self._variable(name)} = {expression} %}}")
        return self._variable(name)

    def _open(self, keyword: str, tokens: list[str]) -> None:
        block = _Block(keyword, self._blocks[-1].dot, _is_occasional(tokens))
        declared = tokens[: tokens.index(":=")][::2] if ":=" in tokens else []
        value = self._expression(tokens[len(declared) * 2 :])
        self._blocks.append(block)
        if keyword == "range":
            items, key = self._new_name(), self._new_name()
            keys = f"({items}|sort(case_sensitive=true) if {items} is mapping else range({items}|length))"
            self.output.append(f"{{% set {items} = {_collection(value)} or [] %}}{{% for {key} in {keys} %}}")
            block.dot = f"{items}[{key}]"
            for name, bound in zip(reversed(declared), (block.dot, key), strict=False):
                self._set(name, bound, is_new=True)
            return
        if declared or keyword == "with":
            value = self._set(declared[0] if declared else "", value, is_new=True)
        self.output.append(f"{{% if {value} %}}")
        if keyword == "with":
            block.dot = value

    def _otherwise(self, tokens: list[str]) -> None:
        block = self._blocks[-1]
        block.dot, block.is_occasional = self._blocks[-2].dot, _is_occasional(tokens)
        if tokens[:1] == ["if"] and block.keyword != "range":
            self.output.append(f"{{% elif {self._expression(tokens[1:])} %}}")
        elif tokens:
            raise UntranslatableError(f"'else {tokens[0]:.40}'")
        else:
            self.output.append("{% else %}")

    def action(self, source: str) -> None:
        tokens = _TOKEN.findall(source)
        match tokens:
            case [("if" | "with" | "range") as keyword, *rest]:
                self._open(keyword, rest)
            case ["else", *rest]:
                self._otherwise(rest)
            case ["end"] if len(self._blocks) > 1:
                self.output.append("{% endfor %}" if self._blocks.pop().keyword == "range" else "{% endif %}")
            case [("break" | "continue") as keyword] if any(block.keyword == "range" for block in self._blocks):
                self.output.append(f"{{% {keyword} %}}")
            case [name, (":=" | "=") as sign, *rest] if re.fullmatch(r"\$\w+", name):
                self._set(name, self._expression(rest), is_new=sign == ":=")
            case _:
                is_response = any(token.endswith(".Response") for token in tokens)
                self._write(f"show({self._expression(tokens)})")
                self.has_response |= is_response

    def check_closed(self) -> None:
        if len(self._blocks) > 1:
            raise UntranslatableError(f"an unclosed {self._blocks[-1].keyword!r}")


def translate(source: str) -> Translation:
    if len(source) > _LONGEST:
        raise UntranslatableError("its length")
    # Ollama runs a template that has no .Messages once for each exchange.
    is_by_turn = not re.search(r"\.Messages\b", source)
    translator = _Translator(is_by_turn)
    at, trims_next = 0, False
    try:
        while (start := source.find("{{", at)) >= 0:
            if not (action := _ACTION.match(source, start)):
                raise UntranslatableError("an unclosed action")
            text = source[at:start].lstrip(_WHITESPACE if trims_next else "")
            translator.text(text.rstrip(_WHITESPACE if action[1] else ""))
            if not action[2].startswith("/*"):
                translator.action(action[2])
            at, trims_next = action.end(), bool(action[3])
        translator.text(source[at:].lstrip(_WHITESPACE if trims_next else ""))
        translator.check_closed()
        if is_by_turn and not translator.has_response:
            translator.action(".Response")
    except (IndexError, SyntaxError, ValueError, RecursionError) as error:
        raise UntranslatableError("a mistake in its syntax") from error
    settings = f"{{% set by_turn = {is_by_turn} %}}{{% set can_think = {'.Thinking' in source} %}}"
    body = f"{{% macro translated(root) %}}{''.join(translator.output)}{{% endmacro %}}"
    return Translation(f"{settings}\n{body}\n{bundled_template('ollama')}", " ".join(translator.plain_text))
