"""Commands that are terminated, hung up on or killed, and installs that fail."""

import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from llama_wizard.distributions import store
from llama_wizard.distributions.run import servers
from support.cli import PROGRAM, environment, llama
from support.distributions import remote_file
from support.processes import HANG_SECONDS, wait_until, wait_until_gone
from support.terminal import Terminal
from support.upstream import MODEL, Upstream


@pytest.fixture(autouse=True)
def _not_under_nohup():
    """The programs that these tests start would inherit an ignored SIGHUP."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.fixture
def upstream():
    with Upstream() as server:
        server.handle_error = lambda *_: None  # a killed client leaves a broken pipe
        yield server


@pytest.fixture
def working(tmp_path, upstream):
    """The saved file of a distribution that has been installed."""
    llama("install", remote_file(tmp_path, upstream))
    return store.path_of("demo").read_text()


@contextmanager
def stalled_install(upstream, program=PROGRAM):
    """An install of other settings, which waits for its first token."""
    begun, may_end = threading.Event(), threading.Event()
    upstream.events = [lambda _: (begun.set(), may_end.wait(HANG_SECONDS)), *upstream.events]
    command = [*program, "install", "demo", "--port", "9"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.PIPE, env=environment()) as install:
        try:
            wait_until(lambda: begun.is_set() or install.poll() is not None)
            assert store.load("demo").server.port == 9  # a running install is not taken for a killed one
            yield install, may_end
        finally:
            may_end.set()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_puts_back_what_worked(working, upstream, number):
    with stalled_install(upstream) as (install, _):
        install.send_signal(number)
        assert b"previous settings" in install.communicate()[1] and install.returncode == 128 + number
    assert store.path_of("demo").read_text() == working


def test_nohup_is_respected(working, upstream):
    with stalled_install(upstream, ("nohup", *PROGRAM)) as (install, may_end):
        install.send_signal(signal.SIGHUP)
        may_end.set()
        assert install.wait() == 0
    assert store.load("demo").server.port == 9


@pytest.mark.parametrize("edit", ["", "# mine\n"])
def test_the_next_run_undoes_a_killed_install_but_no_later_edit(working, upstream, edit):
    with stalled_install(upstream) as (install, _):
        install.kill()
    left = store.path_of("demo").read_text() + edit
    store.path_of("demo").write_text(left)
    llama("show", "demo")
    assert store.path_of("demo").read_text() == (left if edit else working)


@pytest.mark.parametrize("tried_by", ["wizard", "run", None])
@pytest.mark.parametrize("failing", [["install"], ["configure", "--yes"]])
def test_a_failure_puts_back_whatever_has_worked(upstream, tried_by, failing):
    flags = ["--provider", "remote", "--base-url", upstream.url, "--model", MODEL, "--provider-api-key", "none"]
    llama("setup", "demo", *flags, "--yes", "--download" if tried_by == "wizard" else "--no-download")
    if tried_by == "run":
        llama("run", "demo", "Hi")
    upstream.is_ollama = True  # which has no model by another name
    assert "has no model" in llama(*failing, "demo", *flags, "--model", "absent", code=2).err
    assert store.load("demo").provider.model == (MODEL if tried_by else "absent")


def test_sigterm_ends_a_chat_although_ctrl_c_does_not(working):
    with Terminal("run", "demo") as terminal:
        terminal.say("")
        terminal._child.kill(signal.SIGTERM)
        assert terminal.finish() == 128 + signal.SIGTERM


def test_a_server_whose_terminal_closes_cleans_up(working):
    with Terminal("serve", "demo") as terminal:
        terminal.see("Serving")
        pid = servers.find("demo").pid
        terminal._child.ptyproc.fileobj.close()
        wait_until_gone([pid])
    assert not store.has_server_record("demo")


def test_children_are_interrupted_and_a_repeat_spares_the_clean_up():
    """In a program of its own, since it signals all its children."""
    script = """
import os, signal, subprocess, time
from llama_wizard.wizard.signals import Terminated, Termination
with Termination():
    child = subprocess.Popen(["sh", "-c", "sh -c 'echo $$; exec sleep 600'; true"], stdout=subprocess.PIPE)
    print(int(child.stdout.readline()))
    try:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
    except Terminated:
        os.kill(os.getpid(), signal.SIGHUP)
        print(child.wait())
"""
    grandchild, status = map(int, subprocess.check_output([sys.executable, "-c", script], timeout=60).split())
    wait_until_gone([grandchild])
    assert status == -signal.SIGINT
