"""Reading reasoning and tool calls out of text that arrives in any pieces."""

import json
import random
from dataclasses import replace

import pytest

from llama_wizard.providers.reference.text.calls.formats import FORMATS, HERMES, LLAMA_3, MISTRAL, MISTRAL_NAMED
from llama_wizard.providers.reference.text.calls.patterns import atoms
from llama_wizard.providers.reference.text.calls.reading import Calling
from llama_wizard.providers.reference.text.parser import AnswerParser, Markup
from llama_wizard.providers.reference.text.reasoning import CHANNELS, CONTENT_MARKS, REASONING_MARKS
from llama_wizard.providers.reference.text.splitters import CallCollector

THINK = REASONING_MARKS[0]
HARMONY = Markup(CHANNELS[0], calling=Calling(FORMATS["harmony"], {}))
ADD = '{"name": "add", "arguments": {"a": 1}}'


def cut(text, chance):
    edges = sorted(chance.choices(range(len(text) + 1), k=chance.randrange(12)))
    return [text[start:end] for start, end in zip([0, *edges], [*edges, len(text)], strict=True)]


def parse(pieces, markup, stops=()):
    """The reasoning, the content and the calls, taken after each piece as a stream takes them."""
    parser, taken = AnswerParser(markup, stops), []
    for piece in pieces:
        parser.push(piece)
        taken.append(parser.take())
    calls = [(call.name, json.loads(call.arguments)) for call in parser.finish()]
    return *map("".join, zip(*taken, parser.take(), strict=True)), calls


def collect(pieces, format, parallel=True, **properties):
    return parse(pieces, Markup(calling=Calling(format, {"add": {"properties": properties}}, parallel)))[1:]


def split(pieces, is_open=False):
    return parse(pieces, Markup(replace(THINK, is_open=is_open)))[:2]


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
        (MISTRAL, f'[TOOL_CALLS][{ADD}, {{"name": "a', "", 1),
        (FORMATS["granite-3"], '<|tool_call|>[{"arguments": {"a": 1}, "name": "add"}]', "", 1),
        (FORMATS["qwen-xml"], "So.\n<tool_call><function=add><parameter=a>1</parameter></function>", "So.", 1),
        (FORMATS["qwen-xml"], f"<tool_call>\n{ADD}\n</tool_call>", "", 1),
        (FORMATS["glm-4.7"], "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", "", 1),
        (FORMATS["gemma-4"], "<|tool_call>call:add{a: 1}<tool_call|>", "", 1),
        (FORMATS["lfm2"], "<|tool_call_start|>[add(a=1), add( a = 1, )]<|tool_call_end|>Adding.", "Adding.", 2),
        (FORMATS["lfm2"], f"<|tool_call_start|>[{ADD}]<|tool_call_end|>", "", 1),
        (FORMATS["lfm2"], '<|tool_call_start|>[add(a=1), add(a="cut', "", 1),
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
        (FORMATS["glm-4.7"], "Write <tool_call> to call."),
        (FORMATS["qwen-xml"], "<tool_call>\n<function=add>\n<parameter=a>\ncut"),
        (FORMATS["lfm2"], "<|tool_call_start|>[add(1)]<|tool_call_end|>"),
        (FORMATS["lfm2"], "<|tool_call_start|>[add(a=__import__('os'))]"),
        (FORMATS["gemma-4"], "<|tool_call>call:add{a:" + "[" * 5000),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_call_stays_text(format, text):
    assert collect(text, format) == (text, [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "3", "3"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"type": "string", "format": "date"}, '"2020-01-02"', "2020-01-02"),
        ({"type": "integer"}, "3", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3", "3"),
        ({"$ref": "#/properties/b"}, "3", "3"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "object"}, "{'x': [True, None, 'it\\'s']}", {"x": [True, None, "it's"]}),
        ({}, "[1]", [1]),
        ({}, "1 apple", "1 apple"),
    ],
)
def test_the_schema_gives_the_type_of_a_value_between_tags(schema, written, value):
    text = f"<tool_call>\n<function=add>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert collect([text], FORMATS["qwen-xml"], a=schema, b={"type": "string"}) == ("", [("add", {"a": value})])


@pytest.mark.parametrize("name", FORMATS)
def test_written_calls_are_read_back_whatever_their_values_hold(name):
    chance, format = random.Random(0), FORMATS[name]
    parts = [format.opener, format.end, '"', "'", "}", "]", ")", "\\", "\n", "$name", "猫", "; ", "1", "null"]
    others = [-1.5, 7, True, None, [], {"k": ["v", False]}]
    for _ in range(40):
        count = chance.randint(1, 3)
        calls = [("add", {"a": "".join(chance.choices(parts, k=3)), "b": chance.choice(others)}) for _ in range(count)]
        text = format.write(calls)
        assert collect(cut(text, chance), format, a={"type": "string"}) == ("", calls)
        assert collect([text], format, parallel=False, a={"type": "string"}) == ("", calls[:1])


@pytest.mark.parametrize("name", FORMATS)
def test_any_text_gives_the_same_result_in_any_pieces_and_loses_nothing(name):
    chance, format = random.Random(0), FORMATS[name]
    call = format.write([("add", {"a": 1})])
    parts = [*atoms(call), format.opener[:5], *[call, call[:-9], format.opener] * 4, "{}", "[", "]", " ", "\n", "Hi"]
    for _ in range(150):
        text = "".join(chance.choices(parts, k=chance.randrange(8)))
        content, calls = collect([text], format)
        assert collect(cut(text, chance), format) == (content, calls)
        assert calls or content == text


def test_content_streams_before_a_call_begins():
    collector = CallCollector(Calling(HERMES, {}))
    assert list(map(collector.push, ["Hi", " <to", "y>", " <tool_call>", "{"])) == ["Hi", "", " <toy>", "", ""]


@pytest.mark.parametrize(
    ("text", "is_open", "expected"),
    [
        ("\n<think>\nHm.\n\nYes.\n</think>\n\nFour. ", False, ("Hm.\n\nYes.", "Four. ")),
        ("Hm.</think>Four", True, ("Hm.", "Four")),
        ("<think>Cut </thi", False, ("Cut </thi", "")),
        (" <thin air>", False, ("", " <thin air>")),
        ("Use <think>a</think>", False, ("", "Use <think>a</think>")),
    ],
)
def test_reasoning_is_only_what_starts_an_answer(text, is_open, expected):
    assert split([text], is_open) == split(text, is_open) == expected


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALLED = ("Hm.", "", [("add", {"a": 1})])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ANALYSIS + "<|channel|>final<|message|>Four.", ("Hm.", "Four.", [])),
        (ANALYSIS + ANALYSIS + "<|channel|>fin", ("Hm.\nHm.", "", [])),
        (ANALYSIS + '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}', CALLED),
        (ANALYSIS + ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>', CALLED),
        (ANALYSIS + '<|channel|>analysis to=functions.add code<|message|>{"a": 1}', CALLED),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.b<|channel|>c<|message|>{}",
            ("", "Wait.", [("b", {})]),
        ),
        ("to be, with no header", ("", "to be, with no header", [])),
    ],
)
def test_harmony_messages_are_sorted_by_their_headers(text, expected):
    assert parse([text], HARMONY) == parse(text, HARMONY) == expected


def test_marks_around_the_content_are_dropped():
    text = "<think>Hm.</think><response>Four.</response>"
    assert parse(text, Markup(THINK, CONTENT_MARKS[2])) == ("Hm.", "Four.", [])


@pytest.mark.parametrize("thinking", [*REASONING_MARKS[:3], replace(THINK, is_open=True), *CHANNELS])
def test_a_whole_answer_parses_alike_in_any_pieces(thinking):
    chance = random.Random(0)
    format = FORMATS["harmony" if thinking in CHANNELS else "gemma-4"]
    wrapper = CONTENT_MARKS[0]
    marks = [*thinking.fixed_text.split(), wrapper.opener, wrapper.closer]
    markup = Markup(thinking, wrapper, Calling(format, {}), frozenset(marks))
    parts = [*marks, *marks, marks[1][:4], format.write([("add", {})]), ANALYSIS, " to=self", *"< \na", "ST", "OP"]
    for _ in range(400):
        text = chance.choice(["", marks[0]]) + "".join(chance.choices(parts, k=chance.randrange(10)))
        stops = ["STOP"] if thinking not in CHANNELS else []  # after a stop, a later channel is never generated
        assert parse(cut(text, chance), markup, stops) == parse([text], markup, stops)
