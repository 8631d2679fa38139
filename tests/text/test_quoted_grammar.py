"""A quoted grammar must take exactly the JSON spellings of the texts that llguidance lets the original take."""

import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer

from llama_wizard.errors import OptionError
from llama_wizard.providers.reference.text.quoted_grammar import json_quoted

EDITS = r"""
start: "begin" LF edit+ "end" LF?  // a comment, with a "quote
edit: "+" /(.*)/ LF -> added
    | "@" name LF
?name: /[a-z\/]+/
%import common.LF
"""
NESTED = r"""
start: value
value: "(" value* ")" | ESCAPED_STRING | NUMBER
%import common (ESCAPED_STRING, WS)
%import common.INT -> NUMBER
%ignore WS
"""
LETTERS = ["a", "A", "n", "é", "1", " ", "\n", "\t", "\x01", '"', "\\", "/", "]"]


@pytest.fixture(scope="module")
def fits():
    tokenizer = LLTokenizer("byte")

    def check(lark, text):
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return check


def spelled(text):
    return json.dumps(text, ensure_ascii=False)[1:-1]


@pytest.mark.parametrize(
    "body",
    [
        "/.+/",
        "/a?.+/s",
        r"/(?s:.).?/",
        r"/[^a\n]\S?/",
        r'/["\\\/]+|\t/',
        r"/\pL\s*|\P{L}{2}/",
        r"/[]\x00-\x09][[:space:]]?/",
        r'"a\n"i | "\"" "\\"? | "\x01"',
        r'("\t".."1")~2',
    ],
)
def test_short_texts_fit_quoted_exactly_when_they_fit_plain(fits, body):
    lark = f"start: {body}"
    quoted = json_quoted(lark)
    texts = [*LETTERS, "A\n", *map("".join, zip(LETTERS * 4, random.Random(0).choices(LETTERS, k=52), strict=True))]
    outcomes = [fits(lark, text) for text in texts]
    assert any(outcomes)
    assert [fits(quoted, spelled(text)) for text in texts] == outcomes
    assert not any(fits(quoted, unescaped) for unescaped in ("\n", '"', "\\", "a\\N"))


@pytest.mark.parametrize(
    ("lark", "text", "expected"),
    [
        (EDITS, 'begin\n+say("a\\n")\n+\n@a/b\nend', True),
        (EDITS, "begin\n+a\nb\nend", False),
        (EDITS, "begin\nend", False),
        (NESTED, '(1\n("a\\"b" ())\t2)', True),
        (NESTED, '(1 "a)', False),
    ],
)
def test_whole_grammars_keep_their_meaning(fits, lark, text, expected):
    assert fits(lark, text) == fits(json_quoted(lark), spelled(text)) == expected


@pytest.mark.parametrize(
    "lark",
    [
        "start: %json {}",
        "start: <|end|>",
        "start: ~/a/",
        "start: /[a/",
        "start: /a b/x",
        r'start: "\q"',
        "start: a0\n" + "".join(f"a{at}: a{at + 1}\n" for at in range(600)),
        "start: " + '("a" ' * 600 + ")" * 600,
        "start: " + '"a" ' * 20_000,
    ],
    ids=lambda lark: lark[:20],
)
def test_what_cannot_be_quoted_is_refused(lark):
    with pytest.raises(OptionError, match="grammar can't be enforced"):
        json_quoted(lark)
