"""Services, with a stand-in for systemctl. No test reaches a real service manager."""

import os
import plistlib
import subprocess
import sys

import pytest

from llama_wizard.distributions import store
from llama_wizard.distributions.run import services
from llama_wizard.distributions.run.services import LaunchdService, Program, SystemdService
from support.cli import llama
from support.distributions import chat, remote_file, running
from support.real_tools import need_programs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The stand-in is for systemd.")

ODD = 'a "b" \\ 100% $HOME ;\nExecStartPost=/bin/false'
# Notes its arguments. For `restart`, it starts the unit's command with the unit's variables and no others.
SYSTEMCTL = """
import os, pathlib, shlex, subprocess, sys
config = pathlib.Path(os.environ["XDG_CONFIG_HOME"])
with open(config / "calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
if (config / "no-session").exists():
    sys.exit("Failed to connect to bus")
if sys.argv[2] == "restart":
    fields = [line.partition("=")[::2] for line in (config / "systemd/user" / sys.argv[3]).read_text().splitlines()]
    variables = [shlex.split(value)[0] for key, value in fields if key == "Environment"]
    variables += pathlib.Path(dict(fields)["EnvironmentFile"]).read_text().split()
    command = shlex.split(dict(fields)["ExecStart"].replace("$$", "$"))
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.Popen(command, env=dict(each.split("=", 1) for each in variables), cwd="/", **quiet)
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The folder of the user's settings, which also holds the stand-in."""
    folder = tmp_path / "config"
    folder.mkdir()
    (folder / "systemctl").write_text(f"#!{sys.executable} -S\n{SYSTEMCTL}")
    (folder / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    return folder


@pytest.mark.slow
def test_a_service_from_install_to_remove(config, tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("MY_KEY", "open-sesame")
    monkeypatch.setenv("HF_TOKEN", "hf_sesame")
    llama("install", remote_file(tmp_path, upstream), "--no-download")
    install = ("service", "install", "demo", "--api-key", "${env.MY_KEY}")
    assert f"MY_KEY=YOUR_KEY in {services.keys_file()}" in llama(*install, code=2).err
    services.keys_file().write_text("MY_KEY=open-sesame\n")
    assert "Serving at" in llama(*install).err
    unit = config / "systemd/user/llama-wizard-demo.service"
    assert "sesame" not in unit.read_text() and "\nRestart=on-failure\n" in unit.read_text()
    first = running()
    assert chat(first["url"], "open-sesame") == (200, "Paris") and chat(first["url"])[0] == 401
    assert "Serving" in llama("logs", "demo").out

    upstream.cards = []
    assert "has no model" in llama("restart", "demo", code=1).err
    assert "Removed" in llama("service", "remove", "demo").err and not unit.exists()
    assert "has no service" in llama("service", "remove", "demo").err
    calls = (config / "calls").read_text().replace("--user ", "").replace(unit.name, "UNIT").splitlines()
    assert calls == ["daemon-reload", "enable UNIT", *["restart UNIT"] * 2, "disable --now UNIT", "daemon-reload"]


def test_with_no_session_no_unit_is_left(config):
    (config / "no-session").touch()
    assert "Failed to connect to bus" in llama("service", "install", "--port", 0, code=3).err
    (config / "systemctl").unlink()
    assert "has no systemctl" in llama("service", "install", "--port", 0, code=3).err
    assert list(config.rglob("*.service")) == []


def test_systemd_accepts_a_unit_and_reads_odd_text_as_text(tmp_path):
    need_programs("systemd-analyze")
    unit = tmp_path / "llama-wizard.service"
    program = Program([sys.executable, "serve", ODD], {"HF_HOME": ODD}, tmp_path / "100% keys.env")
    unit.write_text(SystemdService(store.FRONT).text(program))

    def verify(**variables):
        variables |= {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        return subprocess.run(
            ["systemd-analyze", "--user", "verify", unit], env=variables, capture_output=True, text=True
        )

    plain = verify()
    assert (plain.returncode, plain.stdout + plain.stderr) == (0, "")
    as_read = verify(SYSTEMD_LOG_LEVEL="debug").stdout
    assert f"Environment: HF_HOME={ODD}\n" in as_read and f"EnvironmentFile: {program.keys}\n" in as_read
    assert "-> ExecStartPost" not in as_read


def test_an_agent_reads_its_keys_from_the_users_file(tmp_path):
    keys = tmp_path / "my keys.env"
    keys.write_text("MY_KEY=open-sesame\n")
    program = Program(["/bin/sh", "-c", 'printf "%s|%s" "$MY_KEY" "$0"', ODD], {"HF_HOME": ODD}, keys)
    text = LaunchdService("demo").text(program)
    agent = plistlib.loads(text.encode())
    assert "sesame" not in text and agent["EnvironmentVariables"] == {"HF_HOME": ODD}
    assert (agent["Label"], agent["KeepAlive"]) == ("llama-wizard.demo", {"SuccessfulExit": False})
    assert subprocess.check_output(agent["ProgramArguments"], text=True) == f"open-sesame|{ODD}"
