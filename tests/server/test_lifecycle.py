import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import openai
import pytest

from support.cli import llama
from support.models import SMOL
from support.serving import serving

ENDLESS = {"model": SMOL, "prompt": "Once", "max_tokens": 8000, "temperature": 1}
IGNORE_END = {"ignore_eos": True}


def complete(client, prompt):
    return client.completions.create(model=SMOL, prompt=prompt, temperature=0, max_tokens=2).choices[0].text


def test_more_clients_than_slots_each_get_their_own_answer(client):
    answers = {
        "Sunday, Monday, Tuesday, Wednesday,": " Thursday,",
        "1, 2, 3, 4,": " 5",
        "January, February, March, April,": " May,",
    }
    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(lambda prompt: complete(client, prompt), [*answers] * 3)) == [*answers.values()] * 3


def test_a_long_answer_does_not_hold_up_another(server, client):
    with client.completions.create(**ENDLESS, extra_body=IGNORE_END, stream=True) as stream:
        next(stream)
        assert complete(client.with_options(timeout=20), "1, 2, 3, 4,") == " 5"
        assert server.request("/health")[0] == 200


@pytest.mark.parametrize("stream", [True, False])
def test_clients_that_leave_free_their_slots(server, client, stream):
    # Left to run, these would hold both slots for minutes.
    with ExitStack() as connections:
        for _ in range(8):
            connection = connections.enter_context(closing(HTTPConnection("127.0.0.1", server.port)))
            connection.request("POST", "/v1/completions", json.dumps({**ENDLESS, **IGNORE_END, "stream": stream}))
        server.request("/health")  # by now they have been read
        with pytest.raises(openai.APITimeoutError):
            complete(client.with_options(timeout=0.5), "1, 2, 3, 4,")
    assert complete(client.with_options(timeout=20), "1, 2, 3, 4,") == " 5"


def test_a_busy_port_is_found_before_the_model_is_read(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = llama("serve", tmp_path, "--port", port, code=3).err
    assert f"port {port}" in error and "`--port`" in error


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_lets_the_answer_under_way_finish(tiny_llama, tmp_path, stop, code):
    with serving(tmp_path, tiny_llama) as server, server.client() as client:
        stream = client.completions.create(model="", prompt="Hi", max_tokens=500, stream=True, extra_body=IGNORE_END)
        server.process.send_signal(stop)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(30) == code
