"""The ranks' lives and deaths."""

import ipaddress
import os
import queue
import shutil
import signal
import time
from contextlib import closing, suppress

import psutil
import pytest
import torch

from llama_wizard.errors import BadInputError, UserError
from llama_wizard.generation import Request
from llama_wizard.providers.protocol import generate
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.registry import start_provider
from support.engine import greedy, random_tokens
from support.models import edit_tensors
from support.serving import serving


def followers(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            found += [child] * any(word.endswith("parallel.follower") for word in child.cmdline())
    return found


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # an orphan, where nothing reaps them
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start(folder, **settings):
    return closing(start_provider(ReferenceConfig(model=str(folder), device="cpu", **settings)))


def text_of(provider, prompt):
    return "".join(chunk.text for chunk in generate(provider, Request(prompt, greedy(40, ignore_eos=True))))


def test_one_device_starts_no_process_or_group(tiny_llama, monkeypatch):
    for name in ("FileStore", "ProcessGroupGloo"):
        monkeypatch.delattr(torch.distributed, name)
    with start(tiny_llama) as provider:
        assert text_of(provider, "Hi") and not followers() and "ranks" not in provider.info.summary


@pytest.mark.slow
def test_a_draft_model_guesses_for_split_ranks_which_end_with_the_provider(tiny_llama):
    prompt = random_tokens(10) * 4
    with start(tiny_llama, quantization="fp32", speculation="none") as provider:
        expected = text_of(provider, prompt)
    with start(tiny_llama, quantization="fp32", tensor_parallel_size=2, draft_model=str(tiny_llama), threads=4) as both:
        assert text_of(both, prompt) == expected and "as 2 ranks" in both.info.summary
        assert "(2 threads," in both.info.summary
        (follower,) = followers()
    assert not follower.is_running()


@pytest.mark.slow
def test_a_ranks_death_fails_running_and_waiting_requests(tiny_llama):
    with start(tiny_llama, tensor_parallel_size=2) as provider:
        (follower,), running, waiting = followers(), queue.SimpleQueue(), queue.SimpleQueue()
        follower.suspend()  # so that the leader is inside an exchange
        for events in (running, waiting):
            provider.submit(Request("Hi", greedy(400)), events.put)
        wait_until(lambda: provider.occupancy().running)
        follower.kill()
        for events in (running, waiting):
            error = events.get(timeout=60)
            assert isinstance(error, UserError) and str(error).startswith("Rank 1 of 2 was ended by SIGKILL")
        assert provider.fault() == error.problem
        with pytest.raises(UserError, match="Rank 1 of 2"):
            text_of(provider, "Hi")


@pytest.mark.slow
def test_a_followers_own_error_reaches_the_user_and_ends_the_ranks(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    weight = torch.ones(300, 144, dtype=torch.bfloat16)
    weight[-1] = torch.nan
    edit_tensors(folder, {"model.layers.0.mlp.up_proj.weight": weight})
    with pytest.raises(BadInputError, match=r"up_proj\.weight holds NaN"):
        start(folder, tensor_parallel_size=2)
    assert not followers()


@pytest.mark.slow
def test_followers_stay_on_loopback_ignore_ctrl_c_and_die_with_a_killed_server(tiny_llama, tmp_path):
    with serving(tmp_path, tiny_llama, "--tensor-parallel-size", 2, TMPDIR=tmp_path) as server:
        (follower,) = followers(server.process.pid)
        sockets = [*follower.net_connections(), *psutil.Process(server.process.pid).net_connections()]
        assert len(sockets) > 2 and all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets)
        assert os.getpgid(follower.pid) != os.getpgid(server.process.pid)
        follower.send_signal(signal.SIGINT)
        status, answer = server.request("/v1/completions", {"prompt": "Hi", "max_tokens": 5, "temperature": 0})
        assert (status, server.request("/health")[0]) == (200, 200), answer
    wait_until(lambda: has_ended(follower))
    assert not list(tmp_path.glob("llama-wizard-*"))


@pytest.mark.slow
def test_an_idle_server_reports_a_dead_rank_and_ends_the_others(model_of, tmp_path):
    with serving(tmp_path, model_of("gpt_neox"), "--tensor-parallel-size", 3, may_fail=True) as server:
        first, second = sorted(followers(server.process.pid), key=lambda process: process.cmdline())
        second.terminate()
        wait_until(lambda: has_ended(first))
        status, health = server.request("/health")
        assert (status, health["message"]) == (503, "Rank 2 of 3 was ended by SIGTERM.")
        status, answer = server.request("/v1/completions", {"prompt": "Hi"})
        assert status >= 500 and "Rank 2 of 3 was ended by SIGTERM. Start" in answer["error"]["message"]
    assert "Traceback" not in server.log.read_text()
