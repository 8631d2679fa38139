"""No request and no connection can take more than its share."""

import json
import random
import socket
import threading
from contextlib import ExitStack, closing, suppress

import pytest

from llama_wizard.generation import Chunk, TokenScore, Usage
from llama_wizard.server import budget, connections, descriptors, encoding, reading
from support.processes import wait_until
from support.serving import Parrot, serving_provider

TEXT = "/v1/completions"
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
DONE = Chunk("", finish_reason="stop")


def connect(server, first_bytes=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), 30)
    connection.sendall(first_bytes)
    return connection


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(2**20):
            received += piece
    return received


def test_a_body_of_too_many_values_is_refused_and_text_does_not_count():
    def status(filler):
        answered, reply = server.request(TEXT, b'{"prompt": "a", "metadata": [%b0]}' % filler)
        return answered, reply.get("error", {}).get("message", "")[:45]

    with serving_provider(Parrot()) as server:
        assert status(b"[]," * reading.MOST_CONTAINERS) == (400, "The request body has more than 100,000 object")
        assert status(b'"",' * reading.MOST_STRINGS) == (400, "The request body has more than 250,000 string")
        assert status(b"0," * reading.MOST_VALUES) == (400, "The request body has more than 1,048,576 valu")
        assert status(json.dumps('[{,"\\' * 300_000).encode() + b",") == (200, "")
        assert server.request(TEXT, {"prompt": "a", **{f"x{at}": 1 for at in range(129)}})[0] == 400


def test_a_reply_in_blocks_is_the_same_json(monkeypatch):
    def value(depth):
        kind = chance.randrange(4 if depth else 1)
        if kind == 0:
            return (leaf := chance.choice([1, None, 'a"\ud83d', 0.5])), leaf
        items = [value(depth - 1) for _ in range(chance.randrange(6))]
        lazy, plain = ([item[side] for item in items] for side in (0, 1))
        if kind == 1:
            return dict(zip("abcdef", lazy, strict=False)), dict(zip("abcdef", plain, strict=False))
        return (lazy if kind == 2 else iter(lazy)), plain

    chance = random.Random(0)
    monkeypatch.setattr(encoding, "_ITEMS_AT_ONCE", 2)
    monkeypatch.setattr(encoding, "_BLOCK_CHARACTERS", 16)
    for _ in range(300):
        lazy, plain = value(4)
        assert json.loads("".join(encoding._blocks(lazy))) == plain


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_once_and_comes_first_in_every_choice(stream):
    prompt_scores = tuple(TokenScore(at, "p", -1.0, (TokenScore(0, "q" * 40, -2.0),)) for at in range(700))

    def answer(request, sink):  # the echo is submitted last, so it also arrives last
        if request.echo:
            sink(Chunk("p" * 700, prompt_scores, "length", Usage(700, 0)))
        else:
            sink(Chunk(seed := str(request.sampling.seed), (TokenScore(1, seed, -3.0),), "stop", Usage(700, 1)))

    body = {"prompt": "a", "echo": True, "logprobs": 1, "n": 3, "seed": 0, "stream": stream}
    with serving_provider(provider := Parrot(answer)) as server:
        replies = server.events(TEXT, body)[:-1] if stream else [server.request(TEXT, body)[1]]
    assert [request.echo for request in provider.requests].count(True) == 1
    for index in range(3):
        pieces = [choice for reply in replies for choice in reply["choices"] if choice["index"] == index]
        assert "".join(piece["text"] for piece in pieces) == "p" * 700 + str(index)
        assert [at for piece in pieces for at in piece["logprobs"]["text_offset"]] == list(range(701))
        assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]


def test_large_requests_are_refused_when_memory_is_short_and_small_ones_still_fit(monkeypatch):
    def answer(request, sink):
        sinks.append(sink)
        sink(Chunk("x" * int(request.prompt), finish_reason=None if request.echo else "stop"))

    sinks = []
    monkeypatch.setattr(budget, "BUDGET_BYTES", 100_000)
    with serving_provider(provider := Parrot(answer)) as server:
        assert server.request(TEXT, {"prompt": "60000"})[0] == 400
        assert len(provider.cancelled) == 1
        with closing(server.send(TEXT, {"prompt": "45000", "echo": True})) as holder:
            server.wait_for(answers_under_way=1, time_to_first_token_seconds_count=1)
            assert server.request(TEXT, {"prompt": "40000"})[0] == 429
            assert server.request(TEXT, {"prompt": "1", "user": "u" * 5000})[0] == 429
            assert server.request(TEXT, {"prompt": "1000"})[0] == 200
            sinks[1](DONE)
            assert holder.getresponse().status == 200
        assert server.request(TEXT, {"prompt": "40000"})[0] == 200
        with server.client() as client:  # what a stream has sent no longer counts
            stream = client.completions.create(model="", prompt="20000", echo=True, stream=True)
            for _ in range(8):
                assert len(next(stream).choices[0].text) == 20_000
                sinks[-1](Chunk("x" * 20_000))
            stream.close()


def test_unfinished_requests_and_unread_answers_are_dropped_and_a_slow_answer_is_not(monkeypatch):
    def answer(request, sink):
        sinks.append(sink)
        if request.prompt == "long":
            sink(Chunk("x" * 2**25))

    sinks = []
    monkeypatch.setattr(connections, "REQUEST_SECONDS", 0.3)
    monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.3)
    monkeypatch.setattr(connections, "_TICKS_A_SECOND", 1)
    with serving_provider(provider := Parrot(answer)) as server, ExitStack() as stack:
        patient = stack.enter_context(closing(server.send(TEXT, {"prompt": "slow"})))
        server.wait_for(answers_under_way=1)
        stack.enter_context(closing(server.send(TEXT, {"prompt": "long", "stream": True})))
        answered = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
        unfinished = HEAD + b"Content-Length: 9\r\n\r\n{"
        starts = (b"", HEAD, unfinished, answered + unfinished)
        for connection in [stack.enter_context(connect(server, start)) for start in starts]:
            assert b"choices" not in read_until_closed(connection)
        wait_until(lambda: provider.cancelled)
        assert [request.prompt for request in provider.cancelled] == ["long"]
        sinks[0](DONE)
        assert patient.getresponse().status == 200


def test_health_answers_when_the_connections_are_used_up(monkeypatch):
    sinks = []
    monkeypatch.setattr(descriptors, "_allowed", lambda: 16)
    with serving_provider(Parrot(lambda request, sink: sinks.append(sink))) as server, ExitStack() as stack:
        busy = [stack.enter_context(closing(server.send(TEXT, {"prompt": "a"}))) for _ in range(6)]
        wait_until(lambda: len(sinks) == 6)
        idle = [stack.enter_context(connect(server)) for _ in range(40)]
        assert server.request("/health")[0] == 200
        assert server.request(TEXT, {"prompt": "a"})[0] == 429
        assert all(read_until_closed(connection) == b"" for connection in idle[:30])
        for sink in sinks:
            sink(DONE)
        assert [connection.getresponse().status for connection in busy] == [200] * 6


def test_requests_that_are_slow_to_prepare_hold_up_no_ordinary_one():
    def answer(request, sink):
        if request.json_schema:
            compiled.wait(60)
        sink(DONE)

    compiled = threading.Event()
    slow = {"prompt": "a", "response_format": {"type": "json_object"}}
    with serving_provider(Parrot(answer)) as server, ExitStack() as stack:
        stack.callback(compiled.set)
        waiting = [stack.enter_context(closing(server.send(TEXT, slow))) for _ in range(40)]
        server.wait_for(answers_under_way=40)
        assert server.request(TEXT, {"prompt": "a"})[0] == server.request("/health")[0] == 200
        assert server.metrics()["answers_under_way"] == 40
        compiled.set()
        assert {connection.getresponse().status for connection in waiting} == {200}
