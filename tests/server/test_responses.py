"""OpenAI's Responses API, through OpenAI's client, which checks each reply against the API's types."""

import json

import openai
import pytest

from llama_wizard.errors import UserError
from llama_wizard.generation import Chunk, Message, Sampling, Tool, ToolCall
from support.scripts import ANSWERING, CALLING, CALLS, CITY, CUT_SHORT
from support.serving import serving_script

TOOLS = [
    {"type": "function", "name": "weather", "description": "Now.", "parameters": CITY, "strict": True},
    {"type": "function", "name": "clock"},
]
both_ways = pytest.mark.parametrize("stream", [False, True])


def respond(server, stream, **options):
    with server.client(_strict_response_validation=True) as client:
        if not stream:
            return client.responses.create(model="demo", **options)
        events = list(client.responses.create(model="demo", stream=True, **options))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    if response.status != "failed":  # Codex reads only the finished items
        assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    return response


@both_ways
def test_a_tools_round_trip(stream):
    question = [{"role": "user", "content": "Weather?"}]
    with serving_script(CALLING, ANSWERING) as server:
        first = respond(server, stream, instructions="Be brief.", input="Weather?", tools=TOOLS)
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in first.output[2:]
        ]
        note = {"role": "developer", "content": [{"type": "input_text", "text": "Hurry."}]}
        second = respond(server, stream, input=[*question, *first.output, *results, note], tools=TOOLS)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.usage.total_tokens, first.usage.input_tokens_details.cached_tokens) == (29, 16)
    assert (second.output_text, second.status) == ("Rain at noon.", "completed")
    asked, told = server.provider.requests
    assert asked.prompt == [Message("system", "Be brief."), Message("user", "Weather?")]
    assert asked.tools == [Tool("weather", "Now.", CITY, strict=True), Tool("clock")]
    assert told.prompt[1:] == [
        Message("assistant", "One moment.", CALLS, reasoning="Ask both."),
        Message("tool", "ok", tool_call_id="call_a"),
        Message("tool", "ok", tool_call_id="call_b"),
        Message("system", "Hurry."),
    ]


def test_the_clients_own_accumulator_rebuilds_a_stream():
    with serving_script(CALLING) as server, server.client() as client:
        with client.responses.stream(model="demo", input="Hi", tools=TOOLS) as stream:
            snapshots = {event.type: event.snapshot for event in stream if hasattr(event, "snapshot")}
        assert snapshots == {
            "response.output_text.delta": "One moment.",
            "response.function_call_arguments.delta": "{}",
        }


@both_ways
def test_codexs_kinds_of_tool_are_called_under_their_own_names(stream):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": r"a/\/\n"},
    }
    tools = [patch, {"type": "web_search"}, {"type": "namespace", "name": "sky", "description": "Up.", "tools": TOOLS}]
    calls = (ToolCall("a", "patch", json.dumps({"input": "a//\n"})), ToolCall("b", "sky__clock", "{}"))
    with serving_script([Chunk("", finish_reason="tool_calls", tool_calls=calls)], ANSWERING) as server:
        custom, spaced = respond(server, stream, input="Hi", tools=tools).output
        result = {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "ok"}]}
        respond(server, stream, input=[custom, spaced, result], tools=tools)
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a//\n")
    assert (spaced.type, spaced.namespace, spaced.name) == ("function_call", "sky", "clock")
    told = server.provider.requests[1]
    assert told.prompt == [Message("assistant", "", calls), Message("tool", "ok", tool_call_id="a")]
    assert [(tool.name, tool.description, tool.grammar) for tool in told.tools] == [
        ("patch", "", r"start: /a\/\/\n/"),
        ("sky__weather", "Up.\n\nNow.", None),
        ("sky__clock", "", None),
    ]


@both_ways
def test_options_arrive_and_a_ceiling_leaves_the_response_incomplete(stream):
    options = {
        "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}, "verbosity": "low"},
        "reasoning": {"effort": "low", "summary": "auto"},
        "tool_choice": {"type": "function", "name": "clock"},
        "include": ["reasoning.encrypted_content"],
    }
    with serving_script(CUT_SHORT) as server:
        response = respond(server, stream, input="Hi", tools=TOOLS, max_output_tokens=1, top_p=0.5, **options)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    [request] = server.provider.requests
    assert (request.sampling, request.json_schema) == (Sampling(max_tokens=1, top_p=0.5), CITY)
    assert (request.tools, request.tool_choice, request.parallel_tool_calls) == ([Tool("clock")], "required", False)
    assert request.template_options == {"reasoning_effort": "low"}


def test_a_failure_in_a_stream_is_a_failed_response():
    with serving_script([Chunk("Ra"), UserError("It broke.")]) as server:
        response = respond(server, True, input="Hi")
    assert (response.status, response.error.message) == ("failed", "It broke.")


def test_what_needs_stored_state_or_more_than_text_is_refused():
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    with serving_script() as server, server.client() as client:
        for options, reason in [
            ({"previous_response_id": "resp_1"}, "stores nothing"),
            ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
            ({"input": [image]}, "no input_image"),
            ({"background": True}, "background"),
            ({"include": ["message.output_text.logprobs"]}, "logprobs"),
            ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ]:
            with pytest.raises(openai.BadRequestError, match=reason):
                client.responses.create(**{"model": "demo", "input": "Hi", **options})
