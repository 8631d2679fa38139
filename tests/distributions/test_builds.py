"""What happens around a build, with a stand-in for uv that downloads nothing."""

import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from llama_wizard.distributions import store
from llama_wizard.distributions.build import environments, own_package
from support.cli import PROGRAM, environment, llama
from support.distributions import remote_file
from support.processes import wait_until
from support.terminal import Terminal

BORROWED = "\n".join(path for path in sys.path if path.endswith("site-packages"))
# Its venv borrows our dependencies, and really gets the wheel that it is given.
UV = f"""
import os, pathlib, sys, sysconfig, time, venv, zipfile
last = pathlib.Path(sys.argv[-1])
packages = lambda prefix: pathlib.Path(sysconfig.get_path("purelib", "venv", dict(base=str(prefix))))
if sys.argv[1] == "venv":
    venv.create(last, symlinks=True)
    (packages(last) / "borrowed.pth").write_text({BORROWED!r})
elif os.environ.get("UV_FAULT") == "fail":
    sys.exit("error: no such package at https://me:hush@index.example/simple")
elif os.environ.get("UV_FAULT") == "hang":
    print("hanging", flush=True)
    time.sleep(120)
elif last.suffix == ".whl" and os.environ.get("UV_FAULT") != "skip":
    zipfile.ZipFile(last).extractall(packages(last.parent / "env"))
"""
CHANGE = ("--environment", "{type: venv, installer: uv, packages: [six]}")


@pytest.fixture
def file(tmp_path, upstream, stand_in):
    stand_in("uv", UV, python=True)
    return remote_file(tmp_path, upstream, {"type": "venv", "installer": "uv"})


def folders():
    return [path.name for path in (store.folder_of("demo") / "builds").iterdir()]


def test_a_second_install_does_nothing_and_a_failed_one_leaves_the_first(file, upstream, monkeypatch):
    assert "The model generates" in llama("install", file).err
    first, requests = environments.current("demo"), len(upstream.bodies)
    assert "Nothing to do" in llama("install", file).err and len(upstream.bodies) == requests
    assert "Nothing to build" in llama("install", file, "--dry-run").out

    monkeypatch.setenv("UV_FAULT", "fail")
    error = llama("install", file, *CHANGE, code=1).err
    log = (store.folder_of("demo") / "build.log").read_text()
    assert "Installing packages failed" in error and "no such package" in error and "no such package" in log
    assert "hush" not in error + log and "previous environment is kept" in error

    monkeypatch.setenv("UV_FAULT", "skip")  # every step passes, and yet it can't generate
    assert "No module named 'llama_wizard'" in llama("install", file, *CHANGE, code=1).err
    assert folders() == [first.id]
    llama("install", file, *CHANGE, "--no-download")
    answer = llama("run", "demo", "Hi")
    assert answer.out == "Paris\n" and "built for other settings" in answer.err

    monkeypatch.setattr(own_package, "digest", lambda: "newer")
    llama("install", file, "--no-download")
    assert "holds another llama-wizard" in llama("show", "demo").err
    llama("rm", "demo", "--yes")
    assert not store.folder_of("demo").exists()


@pytest.mark.parametrize(("change", "code"), [(CHANGE, 1), (("--model", "absent"), 2)])
def test_a_failed_install_puts_back_the_file_that_worked(file, upstream, monkeypatch, change, code):
    upstream.is_ollama = True  # which has no model by another name
    llama("install", file, "--environment", "current")
    monkeypatch.setenv("UV_FAULT", "fail")
    assert "previous settings" in llama("install", file, "--environment", "current", *change, code=code).err
    assert llama("run", "demo", "Hi").out == "Paris\n"


def test_an_environment_is_never_built_unasked(file):
    assert "llama install FILE" in llama("run", file, "Hi", code=2).err
    assert llama("run", file, "Hi", "--environment", "current").out == "Paris\n"


@pytest.mark.slow
def test_two_installs_at_once_make_one_build(file):
    command = {"args": [*PROGRAM, "install", file], "stderr": subprocess.PIPE, "text": True, "env": environment()}
    with subprocess.Popen(**command) as one, subprocess.Popen(**command) as other:
        said = one.stderr.read() + other.stderr.read()
    assert (one.returncode, other.returncode) == (0, 0), said
    assert said.count("Making the venv") == 1 and len(folders()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_build_leaves_the_previous_one_working(file, blow):
    llama("install", file)
    first, log = environments.current("demo"), store.folder_of("demo") / "build.log"
    with subprocess.Popen([*PROGRAM, "install", file, *CHANGE], env=environment(UV_FAULT="hang")) as install:
        wait_until(lambda: "hanging" in log.read_text())
        [tool] = psutil.Process(install.pid).children()
        install.send_signal(blow)
    if blow == signal.SIGKILL:
        tool.kill()
    assert llama("run", "demo", "Hi").out == "Paris\n" and environments.current("demo") == first
    llama("install", file, *CHANGE)
    assert folders() == [environments.current("demo").id] != [first.id]


@pytest.mark.slow
def test_after_an_upgrade_a_terminal_is_offered_a_rebuild(file, monkeypatch):
    monkeypatch.setattr(own_package, "digest", lambda: "older")
    llama("install", file)
    with Terminal("run", "demo", "Hi") as terminal:
        terminal.see(r"holds\s+another\s+llama-wizard")
        terminal.press("y\r")
        terminal.see("Paris")
    assert environments.current("demo").product != "older"


@pytest.mark.slow
def test_an_environment_that_has_gone_is_built_again_and_its_server_ends_with_us(file):
    llama("install", file)
    shutil.rmtree(environments.current("demo").folder)
    with subprocess.Popen([*PROGRAM, "serve", "demo"], stderr=subprocess.PIPE, env=environment()) as serve:
        assert any(line.startswith(b"Serving") for line in serve.stderr)
        [guest] = psutil.Process(serve.pid).children()
        assert guest.cmdline()[0].startswith(str(environments.current("demo").folder))
        serve.kill()
    wait_until(lambda: llama("ps", "--json").json() == [])
