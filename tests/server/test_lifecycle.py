import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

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
def test_clients_that_leave_free_their_places_queued_or_running(server, stream):
    # Left to run, these would hold every slot for minutes.
    before = server.wait_for(answers_under_way=0)
    body = {**ENDLESS, **IGNORE_END, "stream": stream}
    with closing(server.send("/v1/completions", {**body, "n": 3})):
        server.wait_for(requests_running=3)
        with closing(server.send("/v1/completions", body)), closing(server.send("/v1/completions", body)):
            server.wait_for(requests_waiting=2)
        assert server.wait_for(requests_waiting=0, answers_under_way=3)["kv_blocks_used"] >= 3
    after = server.wait_for(requests_running=0, kv_blocks_used=0)
    assert after["answers_total cancelled"] - before["answers_total cancelled"] == 5


def test_one_bad_prompt_of_a_batch_leaves_none_running(server):
    assert server.request("/v1/completions", {**ENDLESS, **IGNORE_END, "prompt": ["Once", ""]})[0] == 400
    server.wait_for(requests_running=0, answers_under_way=0)


def patched(statements):
    """`llama`, after these statements."""
    return sys.executable, "-c", f"{statements}\nfrom llama_wizard.wizard.cli import main\nmain()"


def test_a_dead_engine_fails_running_and_waiting_requests_and_health(tiny_llama, tmp_path):
    dies_once_one_waits = patched(
        "from llama_wizard.providers.reference.engine.loop import Engine\n"
        "Engine.step = lambda self, *_: [] if len(self.scheduler.waiting) < 2 else 1 / 0"
    )
    with serving(tmp_path, tiny_llama, program=dies_once_one_waits, may_fail=True) as server, server.client() as client:
        stream = client.completions.create(model="", prompt="Confidential", stream=True)
        assert server.request("/health")[0] == 200
        for _ in range(2):
            status, answer = server.request("/v1/completions", {"prompt": "Hi"})
            assert (status, answer["error"]["type"]) == (503, "server_error")
        with pytest.raises(openai.APIError, match="engine stopped"):
            list(stream)
        for path in ("/health", "/v1/health", "/v2/health/live", "/v2/health/ready"):
            status, answer = server.request(path)
            assert status == 503 and "ZeroDivisionError" in str(answer)
    assert "Confidential" not in server.log.read_text()


@pytest.mark.slow
def test_answers_that_outlast_the_drain_end_with_an_error(smol_folder, tmp_path):
    impatient = patched("from llama_wizard.server import listener\nlistener.DRAIN_SECONDS = 0.2")
    one_at_a_time = ("--max-seq-len", "8k", "--max-batch-size", "1")
    with serving(tmp_path, SMOL, *one_at_a_time, program=impatient) as server, server.client() as client:
        stream = client.completions.create(**ENDLESS, extra_body=IGNORE_END, stream=True)
        with closing(server.send("/v1/completions", ENDLESS)) as queued:
            server.wait_for(requests_waiting=1)
            server.process.terminate()
            with pytest.raises(openai.APIError, match="server stopped before"):
                list(stream)
            assert queued.getresponse().status == 503
        assert server.process.wait(30) == 0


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
