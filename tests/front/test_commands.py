"""Several models, restarts and logs, with real processes."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import psutil
import pytest

from llama_wizard.distributions import store
from llama_wizard.distributions.run import logs, servers
from llama_wizard.distributions.targets import resolve_target
from llama_wizard.errors import UserError
from llama_wizard.server.failures import ApiError
from llama_wizard.wizard.actions import offers
from llama_wizard.wizard.actions.hosting import ThisHost
from llama_wizard.wizard.actions.room import Room
from support.cli import environment, llama
from support.distributions import remote_file, running, write_file
from support.processes import is_alive, wait_until, wait_until_gone
from support.serving import Server
from support.upstream import delta

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "A private matter"}]
# `llama`, on a machine that has as much free memory as its first argument says.
ON_A_SMALL_MACHINE = """
import sys
from llama_wizard import hardware
from llama_wizard.wizard.cli import main
free = int(sys.argv.pop(1))
hardware.available_memory = lambda: free
main()
"""


def reports():
    return {report["name"]: report for report in llama("ps", "--json").json()}


def test_all_that_is_on_disk_is_offered_and_no_path_is_a_name(tmp_path, tiny_llama, upstream, monkeypatch):
    monkeypatch.setattr("llama_wizard.hub.cached_configs", lambda: {"org/whole": None, "org/partial": None})
    monkeypatch.setattr("llama_wizard.hub.find_on_disk", lambda model, *_: model == "org/whole" and tiny_llama)
    llama("install", remote_file(tmp_path, upstream), "--no-download")
    store.folder_of("broken").mkdir()
    store.path_of("broken").write_text("name: [")
    notes = []
    offered = offers.offered([], {"quantization": "int8", "keep_alive": "1m"}, notes.append)
    assert list(offered) == ["demo", "org/whole"] and "broken is not offered" in notes[0]
    assert offered["org/whole"].provider.quantization.type == "int8" and offered["demo"].server.keep_alive == 60
    assert list(offers.offered([str(tiny_llama), "demo"], {}, notes.append)) == ["tiny-llama", "demo"]


def test_bad_targets_and_flags_are_refused_before_anything_starts(tiny_llama, tmp_path):
    twin = shutil.copytree(tiny_llama, tmp_path / "tiny-llama")
    assert "would both be called" in llama("start", tiny_llama, twin, "--port", 0, code=2).err
    assert "No distribution, file or model" in llama("serve", tiny_llama, "nothing", "--port", 0, code=2).err
    assert "is for one model" in llama("start", "--adapter", "org/lora", code=2).err
    assert "Set api_key" in llama("start", "--host", "0.0.0.0", code=2).err
    assert "is not a time" in llama("start", "--keep-alive", "soon", code=2).err
    assert "not running" in llama("stop").err and "never run" in llama("logs", code=1).err


def test_a_request_starts_no_download_and_no_build(tmp_path, tiny_llama):
    store.save(resolve_target("org/absent", {}))
    store.save(resolve_target(str(write_file(tmp_path, "venv", model=tiny_llama)), {}))
    host = ThisHost(servers.Origin([], {}))
    absent, unbuilt = host.offers()
    with pytest.raises(ApiError, match="llama pull absent"):
        host.plan(absent, [])
    with pytest.raises(UserError, match="llama install demo"):
        host.plan(unbuilt, [])


def test_room_counts_what_is_loaded_by_its_plan_and_notices_other_programs(tiny_llama, monkeypatch):
    room, distribution = Room(), resolve_target(str(tiny_llama), {"device": "cpu"})

    def capacity(free, *held):
        monkeypatch.setattr("llama_wizard.hardware.available_memory", lambda: free * 2**30)
        return room.plan(distribution, [{"cpu": size * 2**30} for size in held])[2]["cpu"] / 2**30

    assert [capacity(10), capacity(9, 4), capacity(2, 4), capacity(12, 4)] == [10, 10, 6, 12]
    with pytest.raises(UserError, match="does not fit"):
        capacity(0)


def test_a_log_is_followed_across_a_rotation_and_two_old_ones_are_kept(tmp_path):
    log = tmp_path / "server.log"
    for run in range(4):
        with logs.begin(log) as file:
            file.write(f"run {run}\nend {run}\n".encode())
    assert [path.read_text()[:5] for path in sorted(tmp_path.glob("server.log*"))] == ["run 3", "run 2", "run 1"]
    assert [list(logs.follow(log, bool, logs.tail_offset(log, count))) for count in (0, 1, 9)] == [
        [],
        ["end 3"],
        ["run 3", "end 3"],
    ]
    lines = logs.follow(log, lambda: True, logs.tail_offset(log, 1))
    assert next(lines) == "end 3"
    with logs.begin(log) as file:
        file.write(b"after\n")
    assert next(lines) == "after"


@pytest.mark.slow
def test_a_running_process_rotates_its_own_log(tmp_path):
    script = """
import sys, time
from llama_wizard.distributions.run import logs
logs.LARGEST_LOG, logs._SECONDS_BETWEEN_CHECKS = 10, 0.01
logs.take_over()
print("a line that is too long", file=sys.stderr)
sys.stdin.read()
print("next", file=sys.stderr)
"""
    log = tmp_path / "server.log"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, env=environment(LLAMA_WIZARD_LOG=log)):
        wait_until(lambda: log.with_suffix(".log.1").exists() and log.exists())
    assert log.with_suffix(".log.1").read_text() + log.read_text() == "a line that is too long\nnext\n"


@pytest.mark.slow
def test_several_models_from_start_to_stop(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("FRONT_KEY", "open-sesame")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    flags = ("--port", 0, "--api-key", "${env.FRONT_KEY}", "--keep-alive", "1h")
    llama("start", *flags)
    assert "running already" in llama("start", *flags).err and "other targets" in llama("start", code=2).err
    file = remote_file(tmp_path, upstream)
    file.write_text(file.read_text() + "defaults: {system: Be brief.}\n")
    llama("install", file, "--no-download")  # it is offered with no restart
    answer = llama("run", "demo", "A private matter")
    assert answer.out == "Paris\n" and "Using the running server" in answer.err
    own, demo = reports().values()
    assert (demo["name"], demo["state"], demo["url"]) == ("demo", "ready", own["url"]) and demo["expires_at"]

    process = psutil.Process(demo["pid"])
    [address] = [each.laddr for each in process.net_connections() if each.status == "LISTEN"]
    assert address.ip == "127.0.0.1" and "open-sesame" not in process.environ().values()
    key = {"Authorization": "Bearer open-sesame"}
    assert Server(None, address.port, None).request("/v1/models", **key)[0] == 401

    front, may_end = Server(None, urlsplit(own["url"]).port, None), threading.Event()
    upstream.events = [delta(content="Par"), lambda _: may_end.wait(60)]
    with closing(front.send(CHAT, {"model": "demo", "messages": HELLO, "stream": True}, **key)) as connection:
        response = connection.getresponse()
        assert any(b"Par" in line for line in response)
        process.kill()
        assert "ended before" in json.loads(response.read().strip().removeprefix(b"data: "))["error"]["message"]
    may_end.set()
    assert upstream.bodies[-1]["messages"] == [{"role": "system", "content": "Be brief."}, *HELLO]
    upstream.events = [delta("stop", content="Rome")]
    assert front.request(CHAT, {"model": "demo", "messages": HELLO}, **key)[0] == 200
    pid = reports()["demo"]["pid"]
    assert "Unloaded demo" in llama("stop", "demo").err and not is_alive(pid)

    log = llama("logs").out
    assert log.count(f"[demo] POST {CHAT} 200") == 2 and "was killed" in log
    assert "private matter" not in log and "open-sesame" not in log
    assert llama("logs", "--tail", 1).out == log.splitlines(keepends=True)[-1]
    llama("restart")
    assert not is_alive(own["pid"]) and servers.find(store.FRONT).key_variable == "FRONT_KEY"
    assert "Stopped" in llama("stop").err and reports() == {}


@pytest.mark.slow
def test_start_takes_a_file_and_restart_reads_it_again_from_any_folder(tmp_path, upstream, monkeypatch):
    file = remote_file(tmp_path, upstream)
    monkeypatch.chdir(tmp_path)
    llama("start", file.name, "--max-queue", 7)
    first = running()["pid"]
    monkeypatch.chdir("/")
    good = file.read_text()
    file.write_text(good + "typo: 1\n")
    assert "Unknown key" in llama("restart", "demo", code=2).err and is_alive(first)
    file.write_text(good + "defaults: {temperature: 0.25}\n")
    llama("restart", "demo")
    assert not is_alive(first) and servers.find("demo").settings["server"]["max_queue"] == 7
    assert Server(None, servers.find("demo").port, None).request(CHAT, {"messages": HELLO})[0] == 200
    assert upstream.bodies[-1]["temperature"] == 0.25
    assert "Stopped" in llama("stop", file).err and "Serving" in llama("logs", "demo").out


@pytest.mark.slow
def test_a_load_over_three_models_with_room_for_two(tmp_path, tiny_llama):
    names = ["one", "two", "three"]
    for name in names:
        store.save(resolve_target(str(tiny_llama), {"name": name, "threads": 1, "device": "cpu"}))
    llama("run", "one", "Hi", "--max-tokens", 1)  # fills the weight cache, so that no server needs torch
    room = int(2.5 * Room().plan(store.load("one"), [])[1]["cpu"])
    command = [sys.executable, "-c", ON_A_SMALL_MACHINE, str(room), "serve", *names, "--port", "0"]
    log = tmp_path / "front.log"
    with log.open("wb") as output, subprocess.Popen(command, stderr=output, env=environment()) as process:
        try:
            wait_until(lambda: servers.find(store.FRONT) or process.poll() is not None)
            front = Server(None, servers.find(store.FRONT).port, None)
            pids, most_at_once = set(), []

            def complete(name):
                status, _ = front.request("/v1/completions", {"model": name, "prompt": "Hi", "max_tokens": 8})
                children = {child.pid for child in psutil.Process(process.pid).children()}
                pids.update(children)
                most_at_once.append(len(children))
                return name, status

            with ThreadPoolExecutor(12) as pool:
                assert Counter(pool.map(complete, names * 8)) == {(name, 200): 8 for name in names}
                victim, other = (report for report in reports().values() if report["model"])
                answers = [pool.submit(complete, each["name"]) for each in (victim, other) * 20]
                answers[0].result()
                psutil.Process(victim["pid"]).kill()
                statuses = {answer.result() for answer in answers}
            assert statuses <= {(other["name"], 200), (victim["name"], 200), (victim["name"], 502)}
            assert complete(victim["name"])[1] == 200 and max(most_at_once) == 2
            assert front.request(f"/v1/models/{other['name']}")[1]["llama_wizard"]["max_batch_size"] == 4
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0 and "needs its memory" in log.read_text() and "Traceback" not in log.read_text()
    assert not any(map(is_alive, pids)) and reports() == {}


@pytest.mark.slow
def test_no_model_outlives_its_distribution_or_a_front_that_is_killed(tmp_path, upstream):
    llama("install", remote_file(tmp_path, upstream), "--no-download")
    llama("start", "--port", 0)
    llama("run", "demo", "Hi")
    removed = reports()["demo"]["pid"]
    llama("rm", "demo", "--yes")
    assert not is_alive(removed)
    llama("install", remote_file(tmp_path, upstream), "--no-download")
    llama("run", "demo", "Hi")
    own, demo = reports().values()
    psutil.Process(own["pid"]).kill()
    wait_until_gone([own["pid"], demo["pid"]])
    assert "ended without `llama stop`" in llama("ps").err
