"""What editors and agents send without their user's asking."""

import codecs
import json
import random

import pytest

from llama_wizard.errors import ContextLengthError
from llama_wizard.generation import Sampling
from llama_wizard.server import bodies, reading
from llama_wizard.server.reading import parse_json
from support.serving import Parrot, serving_provider

CHAT, TEXT, TRITON = "/v1/chat/completions", "/v1/completions", "/v2/models/demo/generate"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
ROUTES = {CHAT: HI, TEXT: {"prompt": "Hi"}, TRITON: {"text_input": "Hi"}}


@pytest.fixture(scope="module")
def parrot():
    with serving_provider(provider := Parrot()) as server:
        server.provider = provider
        yield server


def asked(parrot, path, body):
    """The request that reaches the provider."""
    status, reply = parrot.request(path, body)
    assert status == 200, reply
    return parrot.provider.requests[-1]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    "idle",
    [
        {"keep_alive": "5m", "cache_prompt": True, "store": True, "verbosity": "low", "prompt_cache_retention": "24h"},
        {"cache_control": {"type": "ephemeral"}, "stream_options": {"continuous_usage_stats": True}},
        {"stop": "", "options": {"num_ctx": 2, "num_gpu": 99, "seed": -1, "mirostat": 0, "mirostat_tau": 5}},
        {"stop": [""], "typical_p": 1.0, "grammar": "", "guided_json": None, "use_beam_search": False},
    ],
)
def test_options_that_ask_for_nothing_change_nothing(parrot, path, idle):
    assert asked(parrot, path, ROUTES[path] | idle) == asked(parrot, path, ROUTES[path])


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("options", "sampling"),
    [
        ({"max_tokens": -1}, Sampling()),
        ({"n_predict": 7, "repeat_penalty": 1.1}, Sampling(max_tokens=7, repetition_penalty=1.1)),
        ({"options": {"num_predict": -1, "top_p": 0.5, "stop": ["a", ""]}}, Sampling(top_p=0.5, stop="a")),
        ({"options": {"num_predict": 3, "top_k": 9}, "top_k": 2}, Sampling(max_tokens=3, top_k=2)),
    ],
)
def test_other_servers_names_for_our_options_are_honoured(parrot, path, options, sampling):
    assert asked(parrot, path, ROUTES[path] | options).sampling == sampling


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"options": {"typical_p": 0.5}}, "typical_p"),
        ({"truncate_prompt_tokens": 10}, "truncate_prompt_tokens"),
        ({"temprature": 0}, "temprature"),
        ({"maxTokens": 3}, "maxTokens"),
    ],
)
def test_an_option_that_would_change_the_answer_is_refused_by_name(parrot, path, options, param):
    status, reply = parrot.request(path, ROUTES[path] | options)
    assert status == 400 and f"not support {param}" in str(reply)


def test_an_unknown_field_is_logged_once_without_its_value(parrot, caplog, monkeypatch):
    monkeypatch.setattr(bodies, "_noted", set())
    tool = {"type": "function", "function": {"name": "clock"}, "cache_control": {"type": "Confidential"}}
    for _ in range(2):
        request = asked(parrot, CHAT, HI | {"tools": [tool], "chat_id": "Confidential", "Confidential\nline": 1})
    assert [tool.name for tool in request.tools] == ["clock"]
    assert (caplog.text.count("chat_id"), caplog.text.count("cache_control")) == (1, 1)
    assert "Confidential" not in caplog.text


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        ({"reasoning_effort": "high"}, {"reasoning_effort": "high"}),
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
        ({"reasoning": {"effort": "low", "exclude": False}}, {"reasoning_effort": "low"}),
        ({"think": True}, {"enable_thinking": True}),
        ({"think": "low"}, {"reasoning_effort": "low"}),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"think": True, "chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
    ],
)
def test_each_way_to_ask_for_reasoning_reaches_the_template(parrot, options, variables):
    assert asked(parrot, CHAT, HI | options).template_options == variables


def test_the_last_message_can_be_continued(parrot):
    assert asked(
        parrot, CHAT, HI | {"continue_final_message": True, "add_generation_prompt": False}
    ).continue_final_message
    assert not asked(parrot, CHAT, HI | {"add_generation_prompt": True}).continue_final_message
    assert parrot.request(CHAT, HI | {"add_generation_prompt": False})[0] == 400


def test_a_schema_beside_its_type_is_enforced(parrot):
    shape = {"type": "json_object", "schema": {"type": "array"}}
    assert asked(parrot, CHAT, HI | {"response_format": shape}).json_schema == {"type": "array"}


def test_a_body_may_start_with_a_byte_order_mark(parrot):
    assert asked(parrot, TEXT, codecs.BOM_UTF8 + b'{"prompt": "Hi"}').prompt == "Hi"


def test_half_an_emoji_is_replaced_wherever_it_stands(parrot):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"a": "\ud83c", "b": "\\ud83c"})}}
    messages = [{"role": "user", "content": "🎉\ud83c"}, {"role": "assistant", "tool_calls": [call]}]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"\udf89": {}}}}}
    request = asked(parrot, CHAT, {"messages": messages, "tools": [tool], "stop": "\ud83c"})
    assert (request.prompt[0].content, request.sampling.stop) == ("🎉\ufffd", ("\ufffd",))
    assert json.loads(request.prompt[1].tool_calls[0].arguments) == {"a": "\ufffd", "b": "\\ud83c"}
    assert request.tools[0].parameters == {"properties": {"\ufffd": {}}}


def test_any_mix_of_surrogates_and_backslashes_reads_as_utf_16_does(monkeypatch):
    monkeypatch.setattr(reading, "_PIECE_BYTES", 3)
    chance = random.Random(0)
    for _ in range(500):
        text = "".join(chance.choices(["\ud83c", "\udf89", "\\", "ud83c", "udf89", '"', "é"], k=chance.randrange(8)))
        expected = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
        assert parse_json(json.dumps(text)) == expected


def test_any_providers_refusal_of_a_long_prompt_has_the_words_that_clients_look_for():
    with serving_provider(Parrot(lambda request, sink: sink(ContextLengthError("Too long.")))) as server:
        assert "maximum context length" in server.request(CHAT, HI)[1]["error"]["message"]
