import random
import threading
from contextlib import closing
from dataclasses import fields

import pytest

from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.errors import BadInputError, BusyError, ContextLengthError, OptionError, UserError
from llama_wizard.generation import Message, Request, Sampling, Tool, ToolCall, Usage
from llama_wizard.providers.protocol import generate
from llama_wizard.providers.registry import start_provider
from llama_wizard.providers.remote import bodies
from llama_wizard.providers.remote.config import RemoteConfig
from llama_wizard.providers.remote.connection import Call, Endpoint
from llama_wizard.providers.remote.replies import read_chunks
from support.cli import llama
from support.serving import serving_provider
from support.upstream import MODEL, Upstream, delta

CHAT = [Message("user", "Hi")]
# A value that asks for something, for each option.
SAMPLING = {
    **dict.fromkeys(("temperature", "seed", "logprobs", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("top_p", "top_p_decay", "top_p_min", "min_p", "repetition_penalty"), 0.5),
    **dict.fromkeys(("top_k", "max_tokens", "min_tokens", "beam_width", "length_penalty"), 2),
    **dict.fromkeys(("top_p_reset_ids", "stop_token_ids"), (0,)),
    **dict.fromkeys(("stop", "bad_words"), ("x",)),
    "logit_bias": {1: 2},
    "ignore_eos": True,
    "beam_search_diversity_rate": 1,
}
REQUEST = {
    "echo": True,
    "json_schema": {},
    "tools": [Tool("look"), Tool("see")],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "template_options": {"enable_thinking": False},
    "continue_final_message": True,
    "suffix": "end",
}
DIALECTS = [bodies.OURS, bodies.OLLAMA, bodies.OTHER, *bodies.BY_OWNER.values()]


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


def connect(upstream, model=MODEL, **settings):
    return start_provider(RemoteConfig(model=model, base_url=upstream.url, **settings))


def answer(upstream, request=None):
    with closing(connect(upstream)) as provider:
        return list(generate(provider, request or Request(CHAT)))


def test_the_tables_above_name_every_option():
    assert SAMPLING.keys() == {option.name for option in fields(Sampling)}
    assert REQUEST.keys() | {"prompt", "sampling"} == {option.name for option in fields(Request)}


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_an_option_is_forwarded_or_refused_and_never_dropped(dialect):
    plain = {"tools": [Tool("look")]}
    requests = [Request(CHAT, Sampling(**{name: value}), **plain) for name, value in SAMPLING.items()]
    requests += [Request(CHAT, **plain | {name: value}) for name, value in REQUEST.items()]
    refused = set()
    for request in requests:
        try:
            assert bodies.write_request(request, "m", dialect) != bodies.write_request(
                Request(CHAT, **plain), "m", dialect
            )
        except OptionError as error:
            refused.add(error.option)
    assert refused == {"echo", "suffix"} if dialect is bodies.OURS else {"beam_width"} <= refused
    assert "temperature" not in refused


@pytest.mark.parametrize(("owner", "is_taken"), [("vllm", True), ("llamacpp", True), ("someone", False)])
def test_an_extension_goes_only_to_a_server_that_has_it(upstream, owner, is_taken):
    upstream.cards[0]["owned_by"] = owner
    if is_taken:
        answer(upstream, Request(CHAT, Sampling(top_k=3)))
        assert upstream.bodies[0]["top_k"] == 3
    else:
        with pytest.raises(OptionError, match="top_k"):
            answer(upstream, Request(CHAT, Sampling(top_k=3)))


def test_ollama_is_asked_in_its_own_words_and_held_to_one_call(upstream):
    upstream.is_ollama = True
    calls = [{"index": at, "id": name, "function": {"name": name, "arguments": "{}"}} for at, name in enumerate("ab")]
    upstream.events = [delta(tool_calls=calls), delta("tool_calls")]
    chat = [*CHAT, Message("assistant", "Hello", reasoning="Hm."), *CHAT]
    off = Sampling(top_k=0, min_p=0, repetition_penalty=1)
    options = {"tools": [Tool("a"), Tool("b")], "template_options": {"enable_thinking": False}}
    [last] = answer(upstream, Request(chat, off, parallel_tool_calls=False, **options))
    assert last.tool_calls == (ToolCall("a", "a", "{}"),)
    [sent] = upstream.bodies
    assert (sent["reasoning_effort"], sent["messages"][1]["reasoning"]) == ("none", "Hm.")
    assert not sent.keys() & {"top_k", "min_p", "repetition_penalty", "chat_template_kwargs"}
    assert len(answer(upstream, Request(chat, **options))[0].tool_calls) == 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("reasoning_effort", '"tiny" does not support thinking'),
        ("reasoning_effort", "Unrecognized request argument supplied: reasoning_effort"),
        ("max_tokens", "This model's maximum context length is 512 tokens. However, you requested 65540 tokens."),
        ("max_tokens", "max_tokens is too large: 65535. This model supports at most 4096 completion tokens."),
    ],
)
def test_a_ceiling_or_an_effort_that_the_server_refuses_is_left_out(upstream, option, message):
    upstream.refusal = (400, {"error": {"message": message}})
    upstream.refuses = lambda body: option in body
    request = Request(CHAT, Sampling(max_tokens=65535), template_options={"reasoning_effort": "high"})
    assert answer(upstream, request)[-1].finish_reason == "stop"
    first, second = upstream.bodies
    assert second == {name: value for name, value in first.items() if name != option}


def test_a_prompt_that_is_too_long_by_itself_stays_refused(upstream):
    upstream.refusal = (400, {"error": {"message": "This model's maximum context length is 512 tokens."}})
    with pytest.raises(ContextLengthError):
        answer(upstream, Request(CHAT, Sampling(max_tokens=9)))
    assert len(upstream.bodies) == 2


def test_a_client_of_ollama_is_served_through_a_server_that_lacks_its_options(upstream):
    body = {"messages": [{"role": "user", "content": "Hi"}], "options": {"top_k": 40, "seed": 3}, "repeat_penalty": 1.1}
    with serving_provider(connect(upstream)) as server:
        assert server.request("/v1/chat/completions", body)[0] == 200
        assert server.request("/v1/chat/completions", body | {"top_k": 5})[1]["error"]["param"] == "top_k"
    [sent] = upstream.bodies
    assert sent["seed"] == 3 and not sent.keys() & {"top_k", "repetition_penalty"}


def test_an_answer_ends_with_its_reason_and_usage(upstream):
    chunks = answer(upstream)
    assert [chunk.text for chunk in chunks] == ["Par", "is", ""]
    assert (chunks[-1].finish_reason, chunks[-1].usage) == ("stop", Usage(3, 2))
    assert upstream.bodies[0]["messages"] == [{"role": "user", "content": "Hi"}]


def test_tool_calls_are_whole_however_they_were_cut():
    rng, calls = random.Random(0), (ToolCall("a", "look", '{"at": "the sky"}'), ToolCall("b", "see", '{"n": 12}'))
    for _ in range(50):
        events = [delta(reasoning="Hm.")]
        for index, call in enumerate(calls):
            events.append(delta(tool_calls=[{"index": index, "id": call.id, "function": {"name": call.name}}]))
            cut = rng.randrange(len(call.arguments))
            for part in (call.arguments[:cut], call.arguments[cut:]):
                events.append(delta(tool_calls=[{"index": index, "function": {"arguments": part}}]))
        first, last = read_chunks([*events, delta("tool_calls")])
        assert (first.reasoning, last.tool_calls, last.finish_reason) == ("Hm.", calls, "tool_calls")


@pytest.mark.parametrize(
    ("status", "content", "kind", "message"),
    [
        (400, {"error": {"message": "Too long.", "code": "context_length_exceeded"}}, ContextLengthError, "Too long"),
        (400, {"message": "Bad seed.", "param": "seed"}, OptionError, "Bad seed"),
        (401, {"error": "no"}, UserError, "refused the key"),
        (429, {"error": "Slow down."}, BusyError, "Slow down"),
        (302, "Moved", UserError, "HTTP 302"),
    ],
)
def test_a_refusal_keeps_its_kind(upstream, status, content, kind, message):
    upstream.refusal = (status, content)
    with pytest.raises(UserError, match=message) as caught:
        answer(upstream)
    assert type(caught.value) is kind


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (delta(content="is"), "broke off"),
        ({"error": {"message": "Out of memory."}}, "Out of memory"),
        ({"choices": [7]}, "not in OpenAI's format"),
        (delta("content_filter"), "content_filter"),
    ],
)
def test_a_broken_stream_is_never_a_finished_answer(upstream, last, message):
    upstream.events = [delta(content="Par"), last]
    with pytest.raises(UserError, match=message):
        answer(upstream)


def test_a_cancel_closes_the_connection(upstream):
    closed = threading.Event()
    upstream.events = [delta(content="Par"), lambda handler: handler.rfile.read() or closed.set()]
    with closing(generate(connect(upstream), Request(CHAT))) as chunks:
        next(chunks)
    assert closed.wait(30)


def test_the_key_goes_to_the_server_and_into_no_message(upstream, monkeypatch):
    with pytest.raises(BadInputError, match="TEST_KEY, which is not set"):
        connect(upstream, api_key="${env.TEST_KEY}")
    connect(upstream, api_key="${env.TEST_KEY:=}")
    monkeypatch.setenv("TEST_KEY", "sk-hush")
    upstream.refusal = (403, {"error": "sk-hush may not."})
    with pytest.raises(UserError, match=r"\*\*\* may not"):
        list(generate(connect(upstream, api_key="${env.TEST_KEY}"), Request(CHAT)))
    assert (upstream.keys[0], upstream.keys[-1]) == (None, "Bearer sk-hush")


def test_a_proxy_is_used_for_other_hosts(upstream, monkeypatch):
    monkeypatch.setenv("http_proxy", upstream.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    provider = start_provider(RemoteConfig(model=MODEL, base_url="http://models.invalid/v1"))
    assert next(generate(provider, Request(CHAT))).text == "Par"


def test_a_missing_model_is_named_at_start_up(upstream):
    upstream.is_ollama = True
    assert connect(upstream, "tiny").info.model == "tiny"
    with pytest.raises(BadInputError, match=r"Did you mean 'tiny:latest'.*ollama pull tiny:lates"):
        connect(upstream, "tiny:lates")


def test_flags_alone_reach_a_server_and_a_stopped_one_is_named(upstream):
    arguments = ("run", MODEL, "Hi", "--provider", "remote", "--base-url", upstream.url)
    assert llama(*arguments).out == "Paris\n"
    upstream.shutdown()
    upstream.socket.shutdown(2)  # it refuses connections, and the port stays ours
    assert f"Can't reach {upstream.url}" in llama(*arguments, code=1).err


@pytest.mark.parametrize(
    ("written", "url"),
    [
        ("models.example:8000", "http://models.example:8000/v1"),
        ("https://models.example/openai/v1/", "https://models.example/openai/v1"),
        ("http://models.example/v1/chat/completions", "http://models.example/v1"),
        *(
            (bad, None)
            for bad in ("ftp://a", "http://me:hush@a/v1", "http://a/v1?key=hush", "http://a:b", "http://a b")
        ),
    ],
)
def test_an_address_is_normalised_or_refused(written, url):
    answers = {"provider": "remote", "model": "llama3.2:3b", "base_url": written}
    if url:
        assert from_answers(answers).provider == RemoteConfig(model="llama3.2:3b", base_url=url)
    else:
        with pytest.raises(BadInputError, match="base_url") as caught:
            from_answers(answers)
        assert "hush" not in str(caught.value)


def test_calls_that_share_an_index_stay_apart():
    calls = (ToolCall("a", "look", '{"at": 1}'), ToolCall("b", "look", '{"at": 2}'))
    pieces = [{"index": 0, "id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
    [last] = read_chunks([delta(tool_calls=pieces), delta("tool_calls")])
    assert last.tool_calls == calls


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_a_text_completion_is_held_to_its_schema_or_refused(dialect):
    request = Request("Hi", Sampling(max_tokens=4), json_schema={"type": "object"})
    if dialect.name in ("llama-wizard", "vLLM"):
        assert bodies.write_request(request, "m", dialect)[1]["response_format"] == {"type": "json_object"}
    else:
        with pytest.raises(OptionError, match="response_format"):
            bodies.write_request(request, "m", dialect)


def test_a_malformed_key_or_proxy_is_refused_without_being_quoted(upstream, monkeypatch):
    with pytest.raises(BadInputError, match="one line of ASCII") as key:
        Call(Endpoint(upstream.url, "hush\nhush")).get(f"{upstream.url}/models")
    monkeypatch.setenv("http_proxy", "http://me:hush/hush@proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(BadInputError, match="http_proxy is not an address") as proxy:
        start_provider(RemoteConfig(model=MODEL, base_url="http://models.invalid/v1"))
    assert "hush" not in f"{key.value} {proxy.value}"
