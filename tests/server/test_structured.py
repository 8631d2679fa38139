"""Schemas and tool calls, with a model too small to get either right by itself."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from support.models import SMOL

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "celsius": {"type": "boolean"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's weather.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
QUESTION = {"role": "user", "content": "How warm is it in Paris?"}
ASK = {"model": SMOL, "messages": [QUESTION], "temperature": 0, "max_tokens": 80}


def named(name):
    return {"type": "function", "function": {"name": name}}


def test_an_answer_parses_as_the_clients_class(strict_client):
    class Place(pydantic.BaseModel):
        country: Literal["France", "Italy"]

    class Report(pydantic.BaseModel):
        place: Place
        degrees: int = pydantic.Field(ge=-50, le=50)

    choice = strict_client.chat.completions.parse(**ASK, response_format=Report).choices[0]
    assert isinstance(choice.message.parsed, Report) and choice.finish_reason == "stop"


def test_json_mode_gives_an_object(strict_client):
    messages = [{"role": "user", "content": 'Reply with JSON that has only "city": the capital of France.'}]
    answer = strict_client.chat.completions.create(
        **ASK | {"messages": messages}, response_format={"type": "json_object"}
    )
    assert isinstance(json.loads(answer.choices[0].message.content), dict)


def test_a_forced_call_is_the_same_streamed_or_not_and_its_result_goes_back(strict_client):
    chat, options = strict_client.chat.completions, {**ASK, "tools": TOOLS, "tool_choice": named("weather")}
    whole = chat.create(**options).choices[0]
    with chat.stream(**options) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, choice.message.content or None) == (
            "tool_calls",
            "weather",
            None,
        )
        assert call.function.arguments == whole.message.tool_calls[0].function.arguments
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 31 degrees in Paris."}
    messages = [QUESTION, streamed.message.model_dump(), result]
    reply = chat.create(**ASK | {"messages": messages, "max_tokens": 30}, tools=TOOLS, tool_choice="none")
    assert "31" in reply.choices[0].message.content


def test_a_model_that_was_taught_no_tools_makes_one_required_call_and_stops(strict_client):
    choice = strict_client.chat.completions.create(**ASK, tools=TOOLS, tool_choice="required").choices[0]
    assert (len(choice.message.tool_calls), choice.message.content, choice.finish_reason) == (1, None, "tool_calls")


def test_only_an_allowed_tool_is_called(strict_client):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("time")]}}
    answer = strict_client.chat.completions.create(**ASK, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert [(call.function.name, call.function.arguments) for call in answer.choices[0].message.tool_calls] == [
        ("time", "{}")
    ]


def schema(**rules):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": rules}}}


@pytest.mark.parametrize(
    ("options", "param", "reason"),
    [
        (schema(type="array", uniqueItems=True), "response_format", "uniqueItems"),
        (schema(type="integer", minimum=2, maximum=1), "response_format", "minimum"),
        (schema(type="string", pattern="("), "response_format", "be enforced"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "both or neither"),
        ({**schema(), "extra_body": {"ignore_eos": True}}, "ignore_eos", "combined with a schema"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS, "tool_choice": named("wether")}, "tool_choice", "wether"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice", "names a function"),
        ({"tools": TOOLS * 2}, "tools", "same name"),
        ({"tools": [named('a"b')]}, "tools.0.function.name", "pattern"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0.type", "function"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(client, options, param, reason):
    with pytest.raises(openai.BadRequestError, match=reason) as caught:
        client.chat.completions.create(**ASK, **options)
    assert caught.value.param == param
