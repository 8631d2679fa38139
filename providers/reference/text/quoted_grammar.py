"""Rewrites a Lark grammar to match its texts as they are spelled inside a JSON string.

A model writes a tool's arguments as JSON, so a tool's own grammar has to allow `\\n` where it has a line break.
"""

import graphlib
import json
import re
from functools import lru_cache
from itertools import starmap

from tokenizers import Regex, normalizers

from llama_wizard.errors import OptionError

START_TERMINAL = "RULE_START"
LONGEST_GRAMMAR = 2**16
MOST_PARTS = 500  # rules, terminals and groups: llguidance follows a chain of them by recursion

_ESCAPED = "".join(map(chr, range(0x20))) + '"\\'  # the characters that a JSON string can't hold as they are
_UNESCAPED = r'[^"\\\x00-\x1f]'

_LARK_TOKEN = re.compile(
    r"""(?P<comment>(?://|\#)[^\n]*)
    | (?P<imports>%import[ ]+common(?:\.\w+(?:[ ]*->[ ]*\w+)?|[ ]*\([\w, ]+\)))
    | (?P<range>"(?:\\.|[^"\\\n])*"[ ]*\.\.[ ]*"(?:\\.|[^"\\\n])*")
    | (?P<string>"(?:\\.|[^"\\\n])*"i?)
    | (?P<regex>/(?:\\.|[^/\\])+/[imsux]*)
    | (?P<alias>->[ ]*\w+)
    | (?P<definition>^[ \t]*[!?]*[A-Za-z_][\w-]*(?:\.-?\d+)?[ \t]*:)
    | (?P<name>[A-Za-z_][\w-]*)
    | (?P<ignore>%ignore)
    | (?P<other>~[ ]*\d+|[\s\d()\[\]{}|&+*?,.])
    """,
    re.VERBOSE | re.MULTILINE,
)
_REGEX_TOKEN = re.compile(
    r"""(?P<flags>\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)])
    | (?P<open>\((?:\?P?<\w+>)?)
    | (?P<close>\))
    | (?P<operator>[|*+?^$]|\{[\d, ]+\}|\\[AzbB])
    | (?P<class>\[)
    | (?P<atom>\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\.|.)
    """,
    re.VERBOSE | re.DOTALL,
)
_CLASS_TOKEN = re.compile(r"\[\^?\]?|\\.|.", re.DOTALL)
# The terminals of Lark's `common` that can match a character which JSON escapes.
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[\t\n\f\r ]+",
    "WS_INLINE": r"[\t ]+",
    "ESCAPED_STRING": r'"(?:\\.|[^\\"])*"',
    "SH_COMMENT": "#.*",
    "SQL_COMMENT": "--.*",
    "CPP_COMMENT": r"\/\/.*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
}


def _refusal(problem: str) -> OptionError:
    return OptionError("tools", f"A tool's grammar can't be enforced: {problem}.", "Correct or simplify it.")


def _spelled(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


@lru_cache(maxsize=1024)
def _quoted_atom(atom: str) -> str:
    """For a part of a regex that matches one character."""
    # tokenizers brings a regex library that knows Unicode classes and nested sets, as llguidance does and `re` doesn't.
    portable = re.sub(r"^\\([pP])(\w)$", r"\\\1{\2}", re.sub(r"\\[uU]\{", r"\\x{", atom))
    try:
        unmatched = normalizers.Replace(Regex(portable), "").normalize_str(_ESCAPED)
    except Exception as error:  # it has no type of its own
        raise _refusal(f"{atom[:40]} is not a regular expression") from error
    escapes = [_spelled(character)[1:] for character in _ESCAPED if character not in unmatched]
    if not escapes:
        return atom
    alternatives = "|".join(escape.replace("\\", r"\\") for escape in escapes)
    return rf"(?:[[{atom}]&&{_UNESCAPED}]|(?-i:\\(?:{alternatives})))"


def _class_end(pattern: str, start: int) -> int:
    depth = 0
    for token in _CLASS_TOKEN.finditer(pattern, start):
        depth += token[0].startswith("[") - (token[0] == "]")
        if depth == 0:
            return token.end()
    raise _refusal("a regular expression has a [ without its ]")


def _quoted_regex(pattern: str, flags: str = "") -> str:
    pattern = f"(?{flags}){pattern}" if flags else pattern
    dot_is_all = [False]  # for each open group
    quoted = ""
    at = 0
    while token := _REGEX_TOKEN.match(pattern, at):
        text = token[0]
        at = token.end()
        if token["flags"]:
            if "x" in token["on"]:
                raise _refusal("a regular expression has the flag x")
            is_all = "s" in token["on"] or (dot_is_all[-1] and "s" not in (token["off"] or ""))
            if text.endswith(")"):
                dot_is_all.pop()
            dot_is_all.append(is_all)
        elif token["open"]:
            dot_is_all.append(dot_is_all[-1])
        elif token["close"] and len(dot_is_all) > 1:
            dot_is_all.pop()
        elif token["class"]:
            at = _class_end(pattern, token.start())
            text = _quoted_atom(pattern[token.start() : at])
        elif text == ".":
            text = _quoted_atom(r"[\s\S]" if dot_is_all[-1] else r"[^\n]")
        elif token["atom"] and (text.startswith("\\") or text in _ESCAPED):
            text = _quoted_atom(text)
        quoted += text
    return f"/{quoted}/"


def _string_value(literal: str) -> str:
    """Lark's strings are JSON's, with `\\xHH` as well."""
    try:
        return str(json.loads(re.sub(r"\\.", lambda escape: r"\u00" if escape[0] == r"\x" else escape[0], literal)))
    except ValueError:
        raise _refusal(f"{literal[:40]} is not a string") from None


def _as_regex(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def _quoted_string(literal: str) -> str:
    if literal.endswith("i"):
        return _quoted_regex(_as_regex(_string_value(literal[:-1])), "i")
    return json.dumps(_spelled(_string_value(literal)), ensure_ascii=False)


def _quoted_range(text: str) -> str:
    first, last = (_as_regex(_string_value(end)) for end in re.findall(r'"(?:\\.|[^"\\])*"', text))
    return _quoted_regex(f"[{first}-{last}]")


def _quoted_imports(statement: str) -> str:
    names = re.findall(r"\w+", statement)[2:]
    pairs = [(names[0], names[1])] if "->" in statement else [(name, name) for name in names]
    return "\n".join(
        f"{alias}: {_quoted_regex(_COMMON[name])}" if name in _COMMON else f"%import common.{name} -> {alias}"
        for name, alias in pairs
    )


def _tokens(lark: str) -> list[tuple[str, str]]:
    """Each token's kind and text. A definition's text is only its name."""
    tokens = []
    at = 0
    while at < len(lark):
        if not (token := _LARK_TOKEN.match(lark, at)):
            raise _refusal(f"it has {lark[at : at + 20]!r}, which is not supported")
        kind = str(token.lastgroup)
        tokens.append((kind, re.findall(r"[A-Za-z_][\w-]*", token[0])[0] if kind == "definition" else token[0]))
        at = token.end()
    return tokens


def _is_regular(tokens: list[tuple[str, str]]) -> bool:
    """Whether no rule is recursive and nothing is ignored, so that the whole grammar can be one terminal."""
    uses: dict[str, set[str]] = {}
    used: set[str] = set()
    for kind, text in tokens:
        if kind == "definition":
            used = uses.setdefault(text, set())
        elif kind == "name":
            used.add(text)
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return False
    return all(kind != "ignore" for kind, _ in tokens)


def _checked_tokens(lark: str) -> list[tuple[str, str]]:
    if len(lark) > LONGEST_GRAMMAR:
        raise _refusal(f"it has over {LONGEST_GRAMMAR:,} characters")
    tokens = _tokens(lark)
    if sum(kind == "definition" or text in ("(", "[") for kind, text in tokens) > MOST_PARTS:
        raise _refusal(f"it has over {MOST_PARTS} rules, terminals and groups")
    return tokens


def _with_rules_as_terminals(tokens: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """In Lark, a name in upper case is a terminal."""
    return [
        (kind, f"RULE_{text.upper()}" if kind in ("definition", "name") and text.islower() else text)
        for kind, text in tokens
    ]


def _plain(kind: str, text: str) -> str:
    return {"definition": f"{text}:", "alias": "", "comment": ""}.get(kind, text)


def _quoted(kind: str, text: str) -> str:
    match kind:
        case "string":
            return _quoted_string(text)
        case "range":
            return _quoted_range(text)
        case "regex":
            pattern, _, flags = text[1:].rpartition("/")
            return _quoted_regex(pattern, flags)
        case "imports":
            return _quoted_imports(text)
    return _plain(kind, text)


def as_terminal(lark: str) -> str | None:
    """Definitions in which `START_TERMINAL` matches the grammar's texts, unquoted. None if no terminal can."""
    tokens = _checked_tokens(lark)
    return "".join(starmap(_plain, _with_rules_as_terminals(tokens))) if _is_regular(tokens) else None


def json_quoted(lark: str) -> str:
    """A grammar for what stands between the quotes of a JSON string whose value fits `lark`."""
    tokens = _checked_tokens(lark)
    if not _is_regular(tokens):
        return "".join(starmap(_quoted, tokens))
    # llguidance's lexer can't go back. After /.*/, it takes the backslash of a following "\n" as the start of one
    # more character, such as \", and then has no way to end the line. A single terminal has no such boundaries.
    return f"start: {START_TERMINAL}\n" + "".join(starmap(_quoted, _with_rules_as_terminals(tokens)))
