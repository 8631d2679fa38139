import json
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from llama_wizard.distributions import store
from llama_wizard.distributions.run import servers
from support.cli import PROGRAM, environment, llama
from support.distributions import chat, remote_file, running
from support.processes import is_alive, wait_until
from support.upstream import delta


@pytest.fixture
def demo(tmp_path, upstream):
    llama("install", remote_file(tmp_path, upstream), "--no-download")


def test_a_server_from_start_to_stop(demo, upstream, home):
    assert "never run" in llama("logs", "demo", code=1).err
    started = llama("start", "demo").err
    report = running()
    assert f"at {report['url']}/v1" in started and chat(report["url"]) == (200, "Paris")
    assert report["state"] == "ready" and report["url"] in llama("ps").out
    assert report["memory_bytes"] == pytest.approx(psutil.Process(report["pid"]).memory_info().rss, rel=0.2)

    assert "running already" in llama("start", "demo").err and running()["pid"] == report["pid"]
    assert "other settings" in llama("start", "demo", "--model", "other", code=2).err
    attached = llama("run", "demo", "Hi")
    assert attached.out == "Paris\n" and "Using the running server" in attached.err
    assert "other settings" in llama("run", "demo", "Hi", "--model", "other").err

    shutil.copytree(store.folder_of("demo"), store.folder_of("copy"))
    llama("rm", "copy", "--yes")
    assert running()["pid"] == report["pid"]

    begun, may_end = threading.Event(), threading.Event()
    upstream.events = [delta(content="Par"), lambda _: (begun.set(), may_end.wait(60)), delta("stop", content="is")]
    follow = [*PROGRAM, "logs", "-f", "demo"]
    with ThreadPoolExecutor() as pool, subprocess.Popen(follow, stdout=subprocess.PIPE, env=environment()) as follower:
        assert any(b"Serving" in line for line in follower.stdout)
        answer = pool.submit(chat, report["url"])
        assert begun.wait(60) and follower.poll() is None
        stopping = pool.submit(llama, "stop", "demo")
        wait_until(lambda: all(each.status != "LISTEN" for each in psutil.Process(report["pid"]).net_connections()))
        may_end.set()
        assert answer.result() == (200, "Paris") and "Stopped demo" in stopping.result().err
        assert follower.wait(60) == 0
    assert llama("ps", "--json").json() == [] and "not running" in llama("stop", "demo").err


def test_a_busy_port_is_found_before_anything_starts(demo, upstream):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Can't listen on port" in llama("start", "demo", "--port", taken.getsockname()[1], code=3).err
    assert upstream.keys == []


def test_a_failed_start_gives_the_logs_cause_and_its_exit_code(demo, upstream):
    upstream.cards = []
    error = llama("start", "demo", code=2).err
    assert error.count("has no model '") == 1 and "has no model" in llama("logs", "demo").out
    assert llama("ps").err.startswith("Nothing is running")


def test_a_reused_process_id_gets_no_signal(demo):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        ours = servers.Server.of_this_process(store.load("demo"), 0)
        servers.record("demo", replace(ours, pid=stranger.pid))
        assert "ended without `llama stop`" in llama("ps").err
        assert "not running" in llama("stop", "demo").err
        assert stranger.poll() is None and servers.recorded("demo") is None


def test_rm_stops_a_foreground_server_and_keeps_what_is_not_ours(demo, tmp_path):
    folder = store.folder_of("demo")
    (folder / "notes.txt").write_text("mine")
    (tmp_path / "elsewhere").mkdir()
    (folder / "builds").mkdir()
    (folder / "builds" / "0123456789ab").symlink_to(tmp_path / "elsewhere")
    with subprocess.Popen([*PROGRAM, "serve", "demo"], stderr=subprocess.DEVNULL, env=environment()) as server:
        wait_until(lambda: servers.find("demo") or server.poll() is not None)
        assert chat(running()["url"]) == (200, "Paris")
        assert "not ours" in llama("rm", "demo", "--yes").err
        assert server.wait(60) == 0
    assert sorted(path.name for path in folder.iterdir()) == ["builds", "notes.txt"]
    assert (tmp_path / "elsewhere").exists() and store.names() == []


@pytest.mark.parametrize("command", ["restart", "stop", "logs", "show"])
def test_no_name_reaches_outside_the_store(demo, command):
    assert "No distribution is called" in llama(command, "../distributions/demo", code=2).err


def test_a_start_reads_its_log_where_colour_is_forced(demo, upstream, monkeypatch):
    for variable, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "30"}.items():
        monkeypatch.setenv(variable, value)
    upstream.cards = []
    assert "has no model" in llama("start", "demo", code=2).err
    assert (store.folder_of("demo") / "server.log").read_text().startswith(f"Error: {upstream.url} has no model")


def test_rm_of_a_link_leaves_all_that_it_leads_to(demo):
    build = store.folder_of("demo") / "builds" / "0123456789ab"
    build.mkdir(parents=True)
    store.folder_of("alias").symlink_to(store.folder_of("demo"))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as server:
        ours = servers.Server.of_this_process(store.load("demo"), 0)
        servers.record("demo", replace(ours, pid=server.pid, birth=servers.birth_of(server.pid)))
        llama("rm", "alias", "--yes")
        assert server.poll() is None and build.exists() and store.names() == ["demo"]


def test_no_damage_to_its_records_hides_a_live_server(demo):
    llama("start", "demo")
    pid = running()["pid"]
    record, spare = store.server_records("demo")
    good = json.loads(record.read_text())
    changes = [{"settings": None}, {"settings": {}}, {"pid": "one"}, {"pid": 2**22 + 1}, {"port": []}]
    for text in [
        "",
        "[]",
        record.read_text()[:50],
        *(json.dumps(good | {"server": good["server"] | c}) for c in changes),
    ]:
        record.write_text(text)
        assert running()["pid"] == pid

    record.write_text("{")
    kept = spare.read_text()
    spare.unlink()  # the first release wrote none
    assert running()["pid"] == pid and "Using the running server" in llama("run", "demo", "Hi").err

    spare.write_text(kept)
    shutil.rmtree(store.folder_of("demo"))
    assert running()["pid"] == pid and "Stopped demo" in llama("stop", "demo").err
    assert not is_alive(pid) and not store.has_server_record("demo")
