"""The slow tests start real clusters, on loopback."""

import ipaddress
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest

from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.providers.ray.cluster import Share, places_for, share_of
from support.cli import environment, llama, spawn
from support.models import SMOL
from support.processes import is_alive, wait_until, wait_until_gone
from support.serving import serving

CPU_NODE, GPU_NODE = {"CPU": 16}, {"CPU": 16, "GPU": 4}


def config(**answers):
    return from_answers({"provider": "ray", "model": SMOL, **answers}).provider


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({"replicas": 0}, "at least 1"),
        ({"replicas": 3, "max_replicas": 2}, "at least 3"),
        ({"address": "ray://head:10001"}, "can't stream"),
        ({"address": "head"}, "HOST:PORT"),
        ({"address": "head:70000"}, "HOST:PORT"),
        *(({"gpus_per_replica": value}, "share of one GPU") for value in ("1.5", "-1", "nan", "inf", "two", True)),
        ({"gpus_per_replica": 1, "device": "cpu"}, "Remove one"),
        ({"gpus_per_replica": 0, "device": "cuda"}, "Remove one"),
        ({"gpus_per_replica": 1, "tensor_parallel_size": 3}, "needs 3"),
        ({"gpus_per_replica": 2}, "Set tensor_parallel_size"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_refusals(answers, words):
    with pytest.raises(BadInputError, match=words):
        config(**answers)


@pytest.mark.parametrize(
    ("answers", "nodes", "share", "places"),
    [
        ({}, [CPU_NODE, {"CPU": 2}], Share(4, 0, 4, "auto"), 4),
        ({}, [CPU_NODE, GPU_NODE], Share(1, 1, 1, "cuda"), 4),
        ({}, [GPU_NODE | {"accelerator_type:M3-Max": 1}], Share(4, 0, 4, "auto"), 4),
        ({}, [GPU_NODE | {f"accelerator_type:{kind}": 1} for kind in ("Intel-GPU", "M60")], Share(1, 1, 1, "cuda"), 4),
        ({"device": "cuda"}, [CPU_NODE], Share(1, 1, 1, "cuda"), 0),
        ({"tensor_parallel_size": 3}, [GPU_NODE] * 3, Share(1, 3, 1, "cuda"), 3),
        ({"gpus_per_replica": "0.4"}, [GPU_NODE], Share(1, 0.4, 1, "cuda"), 8),
        ({"gpus_per_replica": 0, "threads": 8}, [GPU_NODE], Share(8, 0, 8, "cpu"), 2),
    ],
)
def test_each_replicas_share(answers, nodes, share, places):
    assert share_of(config(address="auto", **answers), nodes) == share
    assert places_for(share, nodes) == places


def test_private_replicas_divide_the_cores(monkeypatch):
    monkeypatch.setattr("llama_wizard.hardware.usable_threads", lambda: 12)
    assert share_of(config(replicas=2, max_replicas=4), [{"CPU": 4}]) == Share(1, 0, 3, "auto")


def planned(hardware, *flags, code=0):
    return llama("plan", "llama3.1:8b", "--provider", "ray", "--hardware", hardware, *flags, "--json", code=code)


def test_the_plan_counts_every_replica_on_this_machine():
    one, many = planned("cpu:12gb").json(), planned("cpu:12gb", "--max-replicas", 8, code=3).json()
    assert {"replicas", "quantization"} <= {key for each in many["alternatives"] for key in each["changes"]}
    assert many["memory"]["kv_cache_bytes"] == 8 * one["memory"]["kv_cache_bytes"]
    assert many["memory"]["weights_bytes"] == one["memory"]["weights_bytes"]  # they map one cached file
    remote = planned("cpu:12gb", "--replicas", 8, "--address", "auto").json()
    assert remote["memory"]["total_bytes"] == one["memory"]["total_bytes"] - 750 * 2**20  # with no cluster of ours


@pytest.mark.parametrize(
    "settings",
    [
        ("cpu:12gb", "--max-replicas", 8),
        ("2xt4", "--replicas", 4),
        ("4xt4", "--replicas", 2, "--quantization", "none", "--offload", "none"),
        ("2xt4", "--replicas", 4, "--gpus-per-replica", 0.5),
        ("4xt4", "--address", "auto", "--gpus-per-replica", 1, "--quantization", "none", "--offload", "none"),
    ],
)
def test_every_alternative_is_valid_and_fits(settings):
    alternatives = planned(*settings, code=3).json()["alternatives"]
    assert alternatives and all(planned(*settings, *each["flags"]).json()["fits"] for each in alternatives)


def test_the_plan_counts_the_replicas_of_each_card():
    refusal = llama("plan", "llama3.1:8b", "--provider", "ray", "--hardware", "2xt4", "--replicas", 4, code=3).out
    assert "as 4 replicas: it needs 2 more GPUs" in refusal and "--replicas 2 " in refusal
    whole = planned("4xt4", "--replicas", 4).json()["memory"]
    halves = planned("2xt4", "--replicas", 4, "--gpus-per-replica", 0.5, code=3).json()["memory"]
    assert halves["total_bytes"] == 2 * whole["total_bytes"]
    assert planned("t4", "--gpus-per-replica", 0).json()["memory"]["device"] == "cpu"


@pytest.mark.slow
def test_ray_takes_the_bounds_and_a_whole_batch():
    from ray import serve

    from llama_wizard.providers.ray.application import deployment_options
    from llama_wizard.providers.ray.replica import Replica

    options = deployment_options(config(replicas=2, max_replicas=5, max_batch_size=32), Share(1, 1, 1, "cuda"))
    deployment = serve.deployment(Replica, **options)
    scaling = deployment._deployment_config.autoscaling_config
    assert (scaling.min_replicas, scaling.max_replicas, scaling.target_ongoing_requests) == (2, 5, 32)
    assert (deployment.max_ongoing_requests, deployment.ray_actor_options["num_gpus"]) == (64, 1)


def family_of(pid):
    return psutil.Process(pid).children(recursive=True)


def processes_under(pid, title):
    found = []
    for process in family_of(pid):
        with suppress(psutil.Error):
            found += [process] if title in " ".join(process.cmdline()) and is_alive(process.pid) else []
    return found


def replicas_under(pid):
    return processes_under(pid, "ServeReplica")


def is_loopback(address):
    parsed = ipaddress.ip_address(address.ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def assert_private(family):
    for process in family:
        with suppress(psutil.NoSuchProcess):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())  # which asks about clouds
            for connection in process.net_connections():
                assert is_loopback(connection.laddr), (process.cmdline(), connection)


def open_streams(client, count, tokens):
    """Each has had its first token, so all are in a batch at once."""
    streams = []
    for number in range(count):
        options = {"max_tokens": tokens, "stream": True, "extra_body": {"ignore_eos": True}}
        streams.append(client.completions.create(model=SMOL, prompt=f"Story {number}:", **options))
        next(streams[-1])
    return streams


def outcome(stream):
    try:
        return [chunk.choices[0].finish_reason for chunk in stream][-1]
    except openai.APIError as error:
        return error.message


def is_idle(processes):
    return all(process.cpu_percent(0.3) < 10 for process in processes)


@pytest.mark.slow
def test_two_replicas_share_a_load_and_survive_a_kill(tmp_path, smol_folder, ray_folder):
    flags = ["--provider", "ray", "--replicas", 2, "--max-batch-size", 8, "--quantization", "none", "--threads", 1]
    flags += ["--torch-seed", 1]
    with serving(tmp_path, SMOL, *flags, "--api-key", "${env.KEY}", KEY="sesame") as server:
        client, pid = server.client("sesame"), server.process.pid
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").completions.create(model=SMOL, prompt="Hi")
        victim, survivor = replicas_under(pid)
        assert_private(family_of(pid))
        samples = client.completions.create(model=SMOL, prompt="Once", n=4, temperature=2, max_tokens=8).choices
        assert len({sample.text for sample in samples}) == 4

        # With Ray's own limit, only 10 could run. Were they not cancelled, these would take many minutes.
        for stream in open_streams(client, 12, 4000):
            stream.close()
        wait_until(lambda: is_idle([victim, survivor]), 30)

        streams = open_streams(client, 6, 200)
        victim.kill()
        with ThreadPoolExecutor(6) as pool:
            outcomes = list(pool.map(outcome, streams))
        failed = [each for each in outcomes if each != "length"]
        assert 2 <= len(failed) <= 4 and all("The replica that had this request stopped" in each for each in failed)
        assert server.request("/health")[0] == 200
        assert outcome(open_streams(client, 1, 4)[0]) == "length"

        # Once it is back, it alone can answer while the other loads.
        logs = Path(ray_folder, "ray/session_latest/logs/serve")
        wait_until(lambda: next(logs.glob("controller*")).read_text().count("started successfully") == 3)
        survivor.kill()
        wait_until_gone([survivor.pid])
        assert outcome(open_streams(client, 1, 4)[0]) == "length"
        family = [process.pid for process in family_of(pid)]
        server.process.terminate()
        assert server.process.wait(90) == 0
    wait_until_gone(family)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("notes", "words"),
    [([None, None, BadInputError("No such folder.")], "No such folder"), ([None] * 3, "stopped while it loaded")],
)
def test_the_start_ends_when_one_replica_runs_and_another_cannot(monkeypatch, notes, words):
    from llama_wizard.providers.ray import application

    deployment = SimpleNamespace(replica_states={"RUNNING": 1, "STARTING": 1})
    status = SimpleNamespace(status="DEPLOYING", deployments={"Replica": deployment})
    monkeypatch.setattr(application.serve, "status", lambda: SimpleNamespace(applications={"ours": status}))
    queue = SimpleNamespace(size=lambda: 1, get_nowait_batch=lambda size: [notes.pop(0)])
    with pytest.raises(UserError, match=words):
        application._wait_until_loaded(application.Application("ours", None, queue), 2, 2, None)


CLUSTER = """
import sys
from llama_wizard.providers.ray.cluster import private_cluster
with private_cluster(1) as address:
    print(address, flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
def test_on_a_running_cluster_nothing_stays_behind(tmp_path, tiny_llama, ray_folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment()}
    # The cluster is on loopback, so those who join it must be too.
    variables = {"RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as cluster:
        try:
            flags = ["--provider", "ray", "--address", cluster.stdout.readline().strip()]
            refused = spawn("run", tiny_llama, "Hi", *flags, "--device", "mps", code=3, env=environment(**variables))
            assert "mps" in refused.err  # only the replica can know, and its error arrives whole
            wait_until(lambda: not processes_under(cluster.pid, "ServeController"))  # which had no HTTP for others
            with serving(tmp_path, tiny_llama, *flags, "--replicas", 2, **variables) as server:
                assert "room for 1 of 2" in server.log.read_text()
                answer = server.client().completions.create(model=str(tiny_llama), prompt="Hi", max_tokens=3)
                assert answer.usage.completion_tokens > 0 and replicas_under(cluster.pid)
            wait_until(lambda: not replicas_under(cluster.pid))  # the server was killed, and could not tidy up
        finally:
            family = [process.pid for process in family_of(cluster.pid)]
            cluster.kill()
    wait_until_gone(family)
