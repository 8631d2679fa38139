"""The server over a provider that has nothing but the protocol, and whose every move the test decides."""

import dataclasses
import json
import random
from contextlib import closing

import openai
import pytest

from llama_wizard.errors import BusyError, ContextLengthError, UserError
from llama_wizard.generation import Chunk, Sampling, ToolCall, Usage
from support.serving import Parrot, serving_provider

CHAT = {"model": "demo", "messages": [{"role": "user", "content": "Hi"}]}
EVERY_OPTION = {
    **dict.fromkeys(("temperature", "top_p", "top_p_decay", "top_p_min", "min_p", "repetition_penalty"), 0.5),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "length_penalty", "beam_search_diversity_rate"), -1),
    **dict.fromkeys(("top_k", "seed", "max_tokens", "min_tokens", "logprobs", "beam_width"), 2),
    "top_p_reset_ids": [3],
    "stop_token_ids": [4],
    "stop": ["a"],
    "bad_words": ["b"],
    "logit_bias": {5: 1},
    "ignore_eos": True,
}


def test_every_sampling_option_arrives_under_its_own_name():
    assert EVERY_OPTION.keys() == {field.name for field in dataclasses.fields(Sampling)}
    with serving_provider(provider := Parrot()) as server:
        assert server.request("/v1/completions", {"prompt": "a", **EVERY_OPTION})[0] == 200
    assert provider.requests[0].sampling == Sampling(**EVERY_OPTION)


def test_what_only_our_engine_has_is_left_out():
    with serving_provider(Parrot()) as server, server.client() as client:
        assert client.completions.create(model="demo", prompt="Hi").choices[0].text == "Hi"
        assert client.models.retrieve("demo").max_model_len is None
        assert server.request("/tokenize", {"prompt": "Hi"})[0] == 404
        metrics = server.metrics()
        assert metrics["answers_total stop"] == 1 and "kv_blocks" not in metrics


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status"),
    [(ContextLengthError("Long."), 400), (BusyError("Busy."), 429), (KeyError("Confidential"), 500)],
)
def test_a_late_refusal_keeps_its_status_and_a_bug_logs_no_prompt(caplog, stream, error, status):
    with serving_provider(Parrot(lambda request, sink: sink(error))) as server:
        answered, content = server.request("/v1/completions", {"prompt": "Confidential", "stream": stream})
    assert answered == status and "Confidential" not in str(content) + caplog.text
    assert ("KeyError" in caplog.text) == (status == 500)


def test_reasoning_and_calls_are_the_same_streamed_or_not():
    calls = (ToolCall("a", "add", '{"a": "\ud83d"}'), ToolCall("b", "now", "{}"))

    def answer(request, sink):
        sink(Chunk("", reasoning="H"))
        sink(Chunk("Wait.", reasoning="m.", tool_calls=calls[:1]))
        sink(Chunk("", (), "tool_calls", Usage(3, 9, 0, 2), tool_calls=calls[1:]))

    with serving_provider(Parrot(answer)) as server, server.client(_strict_response_validation=True) as client:
        whole = client.chat.completions.create(**CHAT)
        with client.chat.completions.stream(**CHAT, stream_options={"include_usage": True}) as stream:
            streamed = stream.get_final_completion()
    for completion in (whole, streamed):
        message = completion.choices[0].message
        assert (message.content, message.reasoning_content, message.reasoning) == ("Wait.", "Hm.", "Hm.")
        assert tuple(ToolCall(c.id, c.function.name, c.function.arguments) for c in message.tool_calls) == calls
        assert completion.usage.completion_tokens_details.reasoning_tokens == 2


@pytest.mark.parametrize(("calls", "content"), [((ToolCall("a", "now", "{}"),), None), ((), "")])
def test_an_answer_without_text_has_the_same_content_streamed_or_not(calls, content):
    sinks, tools = [], [{"type": "function", "function": {"name": "now"}}]
    last = Chunk("", finish_reason="tool_calls" if calls else "stop", tool_calls=calls)
    with serving_provider(Parrot(lambda request, sink: sink(last))) as server, server.client() as client:
        assert client.chat.completions.create(**CHAT, tools=tools).choices[0].message.content == content
    provider = Parrot(lambda request, sink: (sinks.append(sink), sink(Chunk(""))))
    with (
        serving_provider(provider) as server,
        server.client() as client,
        client.chat.completions.stream(**CHAT, tools=tools) as stream,
    ):
        next(stream)
        sinks[0](last)
        assert stream.get_final_completion().choices[0].message.content == content


def test_liveness_answers_a_head_request():
    with serving_provider(Parrot()) as server:
        assert server.fetch("/health", method="HEAD")[0].status == 200


def test_a_piece_is_sent_without_waiting_for_the_next_and_an_error_follows_the_text_before_it():
    sinks = []
    with serving_provider(Parrot(lambda request, sink: (sinks.append(sink), sink(Chunk("a"))))) as server:
        with server.client() as client:
            stream = client.completions.create(model="demo", prompt="Hi", stream=True)
            for text in "abc":
                assert next(stream).choices[0].text == text
                sinks[0](Chunk(chr(ord(text) + 1)))
            sinks[0](UserError("It broke."))
            assert next(stream).choices[0].text == "d"
            with pytest.raises(openai.APIError, match="It broke"):
                next(stream)
        assert server.metrics()["answers_total error"] == 1


def test_a_full_queue_refuses_at_once_until_there_is_room():
    provider = Parrot(lambda request, sink: request.prompt == "quick" and sink(Chunk("", finish_reason="stop")))
    with serving_provider(provider, max_queue=2) as server, server.client() as client:
        with closing(server.send("/v1/completions", {"prompt": "slow", "n": 3})):
            server.wait_for(answers_under_way=3)
            with pytest.raises(openai.RateLimitError, match="max_queue") as caught:
                client.completions.create(model="demo", prompt="quick")
            assert caught.value.response.headers["retry-after"] == "1"
        assert server.wait_for(answers_under_way=0)["answers_total refused"] == 1
        assert len(provider.cancelled) == 3
        assert server.request("/v1/completions", {"prompt": "quick"})[0] == 200
        assert server.request("/v1/completions", {"prompt": "quick", "n": 4})[0] == 400


def test_a_reader_that_stalls_holds_no_place_and_loses_nothing():
    def answer(request, sink):
        for _ in range(len(request.prompt)):
            sink(Chunk("x" * 2**20))
        sink(Chunk("", finish_reason="stop"))

    with serving_provider(Parrot(answer), max_queue=0) as server:
        with closing(server.send("/v1/completions", {"prompt": "a" * 32, "stream": True})) as stalled:
            response = stalled.getresponse()  # far more is on its way than a socket holds
            server.wait_for(answers_under_way=0)
            assert server.request("/v1/completions", {"prompt": "a"})[0] == 200
            assert response.read().count(b"x" * 2**20) == 32
        assert server.metrics()["answers_total stop"] == 2


def mutated(value, chance):
    oddities = [None, True, -1, 0, 1.5, 10**40, 1e308, "", "x", "auto", [], {}, [[]], [None], [{}], {"type": None}]
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.15:
        return chance.choice(oddities)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = mutated(value[key], chance)
    return changed


def test_no_mangled_body_of_the_translated_apis_gets_a_server_error():
    text = [{"type": "text", "text": "a"}]
    custom = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
    items = [
        {"role": "user", "content": text},
        {"type": "reasoning", "summary": text},
        {"type": "custom_tool_call", "call_id": "1", "name": "c", "namespace": "n", "input": "a"},
        {"type": "function_call_output", "call_id": "1", "output": text},
    ]
    turns = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": text}]},
    ]
    chat = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
        {"role": "tool", "tool_name": "f", "content": "a"},
    ]
    bodies = {
        "/v1/responses": {
            "input": items,
            "tools": [{"type": "namespace", "name": "n", "tools": [custom]}],
            "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "c", "namespace": "n"}]},
            "text": {"format": {"type": "json_schema", "schema": {}}},
        },
        "/v1/messages": {
            "system": text,
            "messages": turns,
            "tools": [{"name": "f", "input_schema": {}}],
            "tool_choice": {"type": "tool", "name": "f"},
            "stop_sequences": ["a"],
        },
        "/api/chat": {"messages": chat, "format": "json", "think": True, "options": {"num_predict": 1, "stop": "a"}},
    }
    chance = random.Random(0)
    with serving_provider(Parrot()) as server:
        for path, body in bodies.items():
            statuses = {server.fetch(path, json.dumps(mutated(body, chance)))[0].status for _ in range(100)}
            assert statuses == {200, 400}


@pytest.mark.slow
def test_no_mangled_body_gets_a_server_error(server):
    function = {
        "name": "f",
        "description": "d",
        "strict": True,
        "parameters": {"properties": {"a": {"type": "null"}}, "required": ["a"]},
    }
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "n"},
        {"role": "assistant", "tool_calls": [call], "reasoning": "r"},
        {"role": "tool", "content": "b", "tool_call_id": "1"},
    ]
    tools = {"messages": messages, "tools": [{"type": "function", "function": function}], "chat_template_kwargs": {}}
    options = {**EVERY_OPTION, "beam_width": 1, "n": 1}
    shape = {"type": "json_schema", "json_schema": {"schema": {"items": function["parameters"]}}}
    bodies = {
        "/v1/completions": {"prompt": [[5], "a"], **options, "echo": True, "best_of": 1, "model": "", "stream": False},
        "/v1/chat/completions": {
            **tools,
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "response_format": shape,
        },
        "/v2/models/smollm2:135m/generate": {
            "text_input": "a",
            "parameters": {"end_id": 1, "beam_width": 2, "stop_words": ["a"]},
        },
        "/tokenize": tools,
        "/detokenize": {"tokens": [1, 2]},
    }
    chance, statuses = random.Random(0), set()
    for path in chance.choices(list(bodies), [8, 6, 2, 3, 1], k=500):
        body = mutated(bodies[path], chance)
        if isinstance(body, dict):
            limit = {"max_tokens": 1} if "chat" in path or "generate" in path else {}
            status, answer = server.request(path, body | limit)
            assert status < 500, (body, answer)
            statuses.add(status)
    assert {200, 400} <= statuses
