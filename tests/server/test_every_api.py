"""What all APIs share: the guard, cancellation, heartbeats, the list of routes and the log."""

import logging
import re
from contextlib import closing

import pytest

from llama_wizard.errors import OptionError
from llama_wizard.generation import Chunk
from llama_wizard.server import exchange
from support.processes import wait_until
from support.scripts import ANSWERING
from support.serving import Parrot, serving_provider, serving_script

CHAT = {"messages": [{"role": "user", "content": "Confidential"}]}
BODIES = {
    "/v1/responses": {"input": "Confidential"},
    "/v1/messages": CHAT,
    "/api/chat": CHAT,
    "/api/generate": {"prompt": "Confidential"},
}


def test_each_api_is_guarded_and_a_client_that_leaves_cancels_its_answer():
    with serving_provider(provider := Parrot(lambda request, sink: sink(Chunk("a"))), "sk-hush") as server:
        key = {"X-Api-Key": "sk-hush"}
        for path, body in BODIES.items():
            assert server.request(path, body)[0] == 401
            assert server.request(path, body, Origin="https://other.example", **key)[0] == 403
            for stream in (False, True):
                provider.requests.clear()
                provider.cancelled.clear()
                with closing(server.send(path, body | {"stream": stream}, **key)):
                    wait_until(lambda: provider.requests)
                wait_until(lambda: provider.cancelled)


@pytest.mark.parametrize(("path", "event"), [("/v1/responses", "response.in_progress"), ("/v1/messages", "ping")])
def test_a_silent_answer_sends_signs_of_life(monkeypatch, path, event):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.01)
    with (
        serving_script([Chunk("")]) as server,
        closing(server.send(path, BODIES[path] | {"stream": True})) as connection,
    ):
        response = connection.getresponse()
        assert [response.readline() for _ in range(18)].count(f"event: {event}\n".encode()) >= 4


def test_an_unknown_route_lists_every_one_that_is_served():
    with serving_script() as server:
        routes = server.request("/")[1]["routes"]
        for path, status in (("/chat/completions", 404), ("/v1/responses", 405)):
            answered, reply = server.request(path)
            assert answered == status and reply["error"]["message"].endswith(f"{', '.join(routes)}.")
    assert {f"POST {path}" for path in BODIES} | {"GET /v1/models", "POST /v1/chat/completions"} <= set(routes)


def test_each_request_is_one_line_of_the_log_and_none_has_a_prompt(caplog):
    def lines():
        return [re.sub(r"time=\d+\.\d{3}s", "TIME", line) for line in caplog.messages]

    caplog.set_level(logging.INFO, "llama_wizard.server.request_log")
    with serving_script(ANSWERING, [OptionError("messages", "The template refused Confidential.")], []) as server:
        assert server.request("/health")[0] == 200
        for path in ("/v1/messages", "/v1/responses"):
            server.request(path, BODIES[path])
        server.request("/api/chat", {"messages": [{"role": "Confidential"}]})
        server.request("/a%0Ab%1B?Confidential")
        with closing(server.send("/v1/messages", CHAT)):
            server.wait_for(answers_under_way=1)
        wait_until(lambda: len(lines()) == 5)
    assert lines() == [
        "POST /v1/messages 200 model=acme/parrot prompt=40 cached=0 generated=4 TIME",
        'POST /v1/responses 400 model=acme/parrot TIME cause="messages was refused."',
        'POST /api/chat 400 TIME cause="messages.0.role is not valid (literal_error)."',
        r'GET "/a\nb\u001b" 404 TIME cause="There is no such route."',
        'POST /v1/messages 499 model=acme/parrot TIME cause="The client left."',
    ]
