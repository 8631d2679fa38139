"""Ollama's API, through Ollama's client."""

import re
from dataclasses import replace

import ollama
import pytest

from llama_wizard.errors import UserError
from llama_wizard.generation import Chunk, Message, Request, Sampling, TokenScore
from support.scripts import ANSWERING, CALLING, CITY, CUT_SHORT
from support.serving import Parrot, serving_provider, serving_script

HI = [{"role": "user", "content": "Hi"}]
both_ways = pytest.mark.parametrize("stream", [False, True])


def connect(server):
    return ollama.Client(server.url, trust_env=False, verify=False)  # plain HTTP, so no certificates to load


def pieces(call, stream, **options):
    reply = call("demo:latest", stream=stream, **options)
    parts = list(reply) if stream else [reply]
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    return parts


def weather(city: str):
    """The weather now."""


@both_ways
def test_a_tools_round_trip_matches_results_by_name(stream):
    tools = [weather, {"type": "function", "function": {"name": "clock"}}]
    with serving_script(CALLING, ANSWERING) as server, connect(server) as client:
        first = pieces(client.chat, stream, messages=HI, tools=tools, think=True)
        said = {
            "role": "assistant",
            "content": "".join(part.message.content for part in first),
            "thinking": "".join(part.message.thinking or "" for part in first),
            "tool_calls": [call for part in first for call in part.message.tool_calls or ()],
        }
        results = [{"role": "tool", "tool_name": name, "content": f"{name} says"} for name in ("clock", "weather")]
        second = pieces(client.chat, stream, messages=[*HI, said, *results], tools=tools)
    assert {part.message.role for part in first} == {"assistant"}
    assert (first[-1].done_reason, first[-1].prompt_eval_count, first[-1].eval_count) == ("stop", 20, 9)
    assert "".join(part.message.content for part in second) == "Rain at noon."
    asked, told = server.provider.requests
    assert (asked.tools[0].parameters["required"], asked.template_options) == (["city"], {"enable_thinking": True})
    _, turn, *answers = told.prompt
    assert (turn.content, turn.reasoning) == ("One moment.", "Ask both.")
    assert [(call.name, call.arguments) for call in turn.tool_calls] == [
        ("weather", '{"city": "Zürich"}'),
        ("clock", "{}"),
    ]
    names = {call.id: call.name for call in turn.tool_calls}
    assert [f"{names[answer.tool_call_id]} says" for answer in answers] == [answer.content for answer in answers]


@both_ways
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"system": "Be brief.", "format": CITY},
            Request([Message("system", "Be brief."), Message("user", "a")], json_schema=CITY),
        ),
        ({"raw": True, "format": "json"}, Request("a", json_schema={"type": "object"})),
        ({"suffix": "z", "keep_alive": "5m"}, Request("a", suffix="z")),
    ],
)
def test_generate_is_a_chat_unless_it_is_raw_or_has_a_suffix(stream, options, expected):
    with serving_script(CUT_SHORT) as server, connect(server) as client:
        parts = pieces(client.generate, stream, prompt="a", options={"num_predict": 1, "num_ctx": 2}, **options)
    assert ("".join(part.response for part in parts), parts[-1].done_reason) == ("Rain", "length")
    assert server.provider.requests == [replace(expected, sampling=Sampling(max_tokens=1))]


def test_logprobs_come_with_their_alternatives():
    score = TokenScore(1, "a", -1.0, (TokenScore(2, "b", -0.5),))
    with serving_script([Chunk("a", (score,), "stop")]) as server, connect(server) as client:
        [shown] = client.chat("demo", HI, logprobs=True, top_logprobs=1).logprobs
    assert (shown.token, shown.logprob, shown.top_logprobs[0].token) == ("a", -1.0, "b")
    assert server.provider.requests[0].sampling.logprobs == 1


@pytest.mark.parametrize("fills_middle", [False, True])
def test_the_model_is_described_as_editors_read_it(fills_middle):
    provider = Parrot()
    provider.info = replace(provider.info, max_seq_len=4096, fills_middle=fills_middle, thinks=True)
    with serving_provider(provider) as server, connect(server) as client:
        assert [model.model for model in client.list().models] == ["acme/parrot"]
        assert [(model.model, model.context_length) for model in client.ps().models] == [("acme/parrot", 4096)]
        shown = client.show("acme/parrot")
        assert server.request("/api/show", {"name": "demo"})[1]["parameters"] == "num_ctx 4096"
        assert re.fullmatch(r"\d+\.\d+\.\d+", server.request("/api/version")[1]["version"])
        assert client.generate("demo").done_reason == client.chat("demo").done_reason == "load"
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert {"tools", "thinking"} <= set(shown.capabilities) and not provider.requests
    assert (".Suffix" in shown.template) == ("insert" in shown.capabilities) == fills_middle


def test_an_error_is_one_string_before_or_in_a_stream():
    with serving_script([Chunk("a"), UserError("It broke.")]) as server, connect(server) as client:
        for call, reason in [
            (lambda: client.show("other"), "not 'other'"),
            (lambda: client.chat("demo", [{**HI[0], "images": [b"a"]}]), "not support images"),
            (lambda: client.generate("demo", "a", context=[1]), "use /api/chat"),
            (lambda: client.generate("demo", "a", template="{{ .Prompt }}"), "not support template"),
            (lambda: client.pull("demo"), "It serves .*POST /api/chat"),
            (lambda: list(client.chat("demo", HI, stream=True)), "It broke"),
        ]:
            with pytest.raises(ollama.ResponseError, match=reason):
                call()
