"""Reading reasoning and tool calls out of text that arrives in any pieces."""

import json
import random

import pytest

from llama_wizard.providers.reference.text.splitters import CallCollector, Calling, ReasoningSplitter, Thinking
from llama_wizard.providers.reference.text.tool_formats import HERMES, LLAMA_3, MISTRAL, MISTRAL_NAMED, format_in

FORMATS = [HERMES, LLAMA_3, MISTRAL, MISTRAL_NAMED]
ADD = '{"name": "add", "arguments": {"a": 1}}'


def cut(text, chance):
    edges = sorted(chance.choices(range(len(text) + 1), k=chance.randrange(12)))
    return [text[start:end] for start, end in zip([0, *edges], [*edges, len(text)], strict=True)]


def collect(pieces, format, parallel=True):
    collector = CallCollector(Calling(format, frozenset({"add"}), parallel))
    streamed = "".join(map(collector.push, pieces))
    rest, calls = collector.flush()
    return streamed + rest, [(call.name, json.loads(call.arguments)) for call in calls]


def split(pieces, has_begun=False):
    splitter = ReasoningSplitter(Thinking("<think>", "</think>", has_begun))
    return tuple(map("".join, zip(*map(splitter.push, pieces), splitter.flush(), strict=True)))


@pytest.mark.parametrize(
    ("format", "text", "content", "count"),
    [
        (HERMES, f"One moment.\n\n<tool_call>\n{ADD}\n</tool_call>\n", "One moment.", 1),
        (HERMES, f"<tool_call>{ADD}", "", 1),
        (HERMES, f"<tool_call>[{ADD}, {ADD}]</tool_call> Done.", " Done.", 2),
        (HERMES, '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>', "", 1),
        (HERMES, f'<tool_call>{ADD}</tool_call><tool_call>{{"name": "a', "", 1),
        (LLAMA_3, ' {"type": "function", "name": "add", "parameters": {"a": 1}}', "", 1),
        (LLAMA_3, '{"type": "function", "function": "add", "parameters": {"a": 1}}', "", 1),
        (LLAMA_3, '{"type": "function", "function": {"name": "add", "parameters": {"a": 1}}}', "", 1),
        (MISTRAL_NAMED, '[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "", 1),
    ],
)
def test_calls_are_read_as_models_really_write_them(format, text, content, count):
    assert collect(text, format) == (content, [("add", {"a": 1})] * count)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, "a < b, and <tool is no tag \n"),
        (HERMES, "Write <tool_call> to call."),
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "add", "arguments": [1]}</tool_call>'),
        (HERMES, "<tool_call>" + "[" * 5000),
        (LLAMA_3, '{"name": "Ada", "parameters": {}}'),
        (LLAMA_3, '{"function": "sine"}'),
        (LLAMA_3, f"For example: {ADD}"),
        (MISTRAL, "[TOOL_CALLS] []"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_call_stays_text(format, text):
    assert collect(text, format) == (text, [])


@pytest.mark.parametrize("format", FORMATS)
def test_written_calls_are_read_back_whatever_their_strings_hold(format):
    chance = random.Random(0)
    atoms = [*format.marks, '"', "}", "]", "\\", "\n", "NAME", "猫", "; "]
    for _ in range(200):
        calls = [("add", {"a": "".join(chance.choices(atoms, k=4))}) for _ in range(chance.randint(1, 3))]
        text = format.write([(name, json.dumps(arguments)) for name, arguments in calls])
        assert collect(cut(text, chance), format) == ("", calls)
        assert collect([text], format, parallel=False) == ("", calls[:1])


@pytest.mark.parametrize("format", FORMATS)
def test_any_text_gives_the_same_result_in_any_pieces_and_loses_nothing(format):
    chance = random.Random(0)
    atoms = [*format.marks, format.opener[:5], ADD, ADD[:20], "add", "{}", "[", "]", " ", "\n", "Hi"]
    for _ in range(1000):
        text = "".join(chance.choices(atoms, k=chance.randrange(8)))
        content, calls = collect([text], format)
        assert collect(cut(text, chance), format) == (content, calls)
        assert calls or content == text


def test_content_streams_before_a_call_begins():
    collector = CallCollector(Calling(HERMES, frozenset(), True))
    assert list(map(collector.push, ["Hi", " <to", "y>", " <tool_call>", "{"])) == ["Hi", "", " <toy>", "", ""]


@pytest.mark.parametrize(
    ("text", "has_begun", "expected"),
    [
        ("\n<think>\nHm.\n\nYes.\n</think>\n\nFour. ", False, ("Hm.\n\nYes.", "Four. ")),
        ("Hm.</think>Four", True, ("Hm.", "Four")),
        ("<think>Cut </thi", False, ("Cut </thi", "")),
        (" <thin air>", False, ("", " <thin air>")),
        ("Use <think>a</think>", False, ("", "Use <think>a</think>")),
    ],
)
def test_reasoning_is_only_what_starts_an_answer(text, has_begun, expected):
    assert split([text], has_begun) == split(text, has_begun) == expected


def test_reasoning_splits_alike_in_any_pieces():
    chance = random.Random(0)
    for _ in range(2000):
        text = "".join(chance.choices(["<think>", "</think>", "</th", "<", " ", "\n", "a"], k=chance.randrange(8)))
        has_begun = chance.random() < 0.3
        assert split(cut(text, chance), has_begun) == split([text], has_begun)


def test_xml_between_hermes_tags_is_not_taken_for_its_format():
    assert format_in("<tool_call>\n<function=name>") is None
