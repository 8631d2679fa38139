"""The arguments of a tool that has a grammar of its own, which its one string, `input`, must fit."""

from llama_wizard.providers.reference.text.calls.literals import GEMMA_QUOTE
from llama_wizard.providers.reference.text.calls.notations import GemmaObject, JsonObject, Notation, PythonKeywords
from llama_wizard.providers.reference.text.constraints.lark import Lark
from llama_wizard.providers.reference.text.quoted_grammar import START_TERMINAL, as_terminal, json_quoted


def _bare(lark: Lark, grammar: str, closer: str) -> str:
    """The input as it is, and then the closer."""
    if (terminal := as_terminal(grammar)) is None:
        return f"{lark.nested(grammar)} {lark.literal(closer)}"
    # A grammar that takes any text would otherwise take the closer too, and never end.
    inner = lark.empty_copy()
    return lark.nested(f"{inner.source(inner.text_through(closer, START_TERMINAL))}\n{terminal}")


def input_arguments(lark: Lark, grammar: str, notation: Notation) -> str:
    if isinstance(notation, JsonObject):
        return rf'"{{\"input\":" " "? "\"" {lark.nested(json_quoted(grammar))} "\"" "}}"'
    if isinstance(notation, PythonKeywords):
        return rf'"(input=\"" {lark.nested(json_quoted(grammar))} "\"" ")"'
    if isinstance(notation, GemmaObject):
        return f'"{{input:" {lark.literal(GEMMA_QUOTE)} {_bare(lark, grammar, GEMMA_QUOTE)} "}}"'
    return f"{lark.literal(notation.opening('input', is_string=True))} {_bare(lark, grammar, notation.after)}"
