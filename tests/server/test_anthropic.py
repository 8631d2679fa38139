"""Anthropic's Messages API, through Anthropic's client."""

import anthropic
import pytest

from llama_wizard.errors import ContextLengthError, OptionError, UserError
from llama_wizard.generation import Chunk, Message, Sampling, Tool
from support.cli import FRANCE
from support.models import SMOL
from support.scripts import ANSWERING, CALLING, CALLS, CITY, CUT_SHORT
from support.serving import Parrot, serving_provider, serving_script

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [
    {"name": "weather", "description": "Now.", "input_schema": CITY, "cache_control": {"type": "ephemeral"}},
    {"name": "clock", "input_schema": {"type": "object"}},
]
both_ways = pytest.mark.parametrize("stream", [False, True])


def connect(server, key="unused"):
    direct = anthropic.DefaultHttpxClient(trust_env=False, verify=False)  # plain HTTP, so no certificates to load
    options = {"max_retries": 0, "timeout": 90, "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=server.url, api_key=key, http_client=direct, **options)


def ask(server, stream=False, key="unused", **options):
    options = {"model": "demo", "max_tokens": 50, "messages": HI, **options}
    with connect(server, key) as client:
        if not stream:
            return client.messages.create(**options)
        with client.messages.stream(**options) as events:
            return events.get_final_message()


@both_ways
def test_a_tools_round_trip(stream):
    header = "x-anthropic-billing-header: cch=1f;"
    system = [{"type": "text", "text": text} for text in (header, f"{header}\n\nBe brief.")]
    results = [
        {"type": "tool_result", "tool_use_id": "call_a", "content": [{"type": "text", "text": "rain"}]},
        {"type": "tool_result", "tool_use_id": "call_b", "content": "stopped", "is_error": True},
        {"type": "text", "text": "Hurry."},
    ]
    with serving_script(CALLING, ANSWERING) as server:
        first = ask(server, stream, system=system, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
        history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        second = ask(server, stream, messages=history, tools=TOOLS)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    usage = first.usage
    assert (first.stop_reason, usage.input_tokens, usage.cache_read_input_tokens) == ("tool_use", 4, 16)
    assert (second.content[0].text, second.stop_reason, second.usage.output_tokens) == ("Rain at noon.", "end_turn", 4)
    asked, told = server.provider.requests
    assert asked.prompt == [Message("system", "Be brief."), Message("user", "Hi")]
    assert asked.tools == [Tool("weather", "Now.", CITY), Tool("clock", "", {"type": "object"})]
    assert (asked.template_options, told.template_options) == ({"enable_thinking": True}, {"enable_thinking": False})
    assert told.prompt[1:] == [
        Message("assistant", "One moment.", CALLS, reasoning="Ask both."),
        Message("tool", "rain", tool_call_id="call_a"),
        Message("tool", "Error: stopped", tool_call_id="call_b"),
        Message("user", "Hurry."),
    ]


@both_ways
def test_options_arrive_and_each_ending_has_its_reason(stream):
    options = {
        "output_config": {"format": {"type": "json_schema", "schema": CITY}, "effort": "high"},
        "thinking": {"type": "adaptive"},
        "tool_choice": {"type": "tool", "name": "clock"},
    }
    with serving_script(CUT_SHORT, [Chunk("a", finish_reason="stop", stop_string="END")]) as server:
        cut = ask(server, stream, tools=TOOLS, **options)
        stopped = ask(server, stream, stop_sequences=["END"], messages=[*HI, {"role": "assistant", "content": "Oh"}])
    assert (cut.stop_reason, stopped.stop_reason, stopped.stop_sequence) == ("max_tokens", "stop_sequence", "END")
    forced, prefilled = server.provider.requests
    assert (forced.json_schema, forced.template_options) == (CITY, {"reasoning_effort": "high"})
    assert ([tool.name for tool in forced.tools], forced.tool_choice) == (["clock"], "required")
    assert prefilled.sampling == Sampling(max_tokens=50, stop="END")
    assert prefilled.continue_final_message and not forced.continue_final_message


def test_a_model_that_always_thinks_answers_unless_thinking_is_expressly_off():
    def answer(request, sink):
        if request.template_options:
            raise OptionError("chat_template_kwargs", "It always thinks.")
        sink(Chunk("a", reasoning="Hm.", finish_reason="stop"))

    with serving_provider(Parrot(answer)) as server:
        assert [block.type for block in ask(server).content] == ["thinking", "text"]
        with pytest.raises(anthropic.BadRequestError, match="always thinks"):
            ask(server, thinking={"type": "disabled"})


def test_errors_have_anthropics_shape_and_the_key_its_header():
    image = [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "data:,"}}]}]
    turns = [ContextLengthError("Long.")], [Chunk("a"), UserError("It broke.")]
    with serving_script(*turns, key="sk-hush") as server:
        for options, kind, reason in [
            ({"key": "sk-hus"}, "authentication_error", "X-Api-Key"),
            ({"model": "claude"}, "not_found_error", "acme/parrot"),
            ({"messages": image}, "invalid_request_error", "no image block"),
            ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request_error", "tools.0"),
            ({}, "invalid_request_error", "prompt is too long"),
            ({"stream": True}, "api_error", "It broke"),
        ]:
            with pytest.raises(anthropic.APIStatusError, match=reason) as caught:
                ask(server, **{"key": "sk-hush", **options})
            assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_a_real_model_is_listed_counts_what_it_reads_and_continues_a_prefill(server):
    chat = [{"role": "user", "content": FRANCE}, {"role": "assistant", "content": "The capital of France is"}]
    with connect(server) as client:
        assert [(model.id, model.max_input_tokens) for model in client.models.list()] == [(SMOL, 8192)]
        count = client.messages.count_tokens(model=SMOL, system="Be brief.", messages=chat).input_tokens
    options = {"system": "Be brief.", "stop_sequences": ["is"], "extra_body": {"temperature": 0}}
    answer = ask(server, model=SMOL, messages=chat, max_tokens=32_000, **options)
    assert (answer.content[0].text, answer.stop_sequence) == (" Par", "is")
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == count
