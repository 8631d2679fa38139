"""Real pip and uv install stand-in wheels from a loopback index."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from uv import find_uv_bin

from llama_wizard import hardware
from llama_wizard.distributions.build.builder import LOCK_FILE
from llama_wizard.distributions.build.prefix import VenvBuilder
from llama_wizard.distributions.build.recipe import Recipe, parse_pins
from llama_wizard.distributions.build.steps import Step, run_steps
from llama_wizard.distributions.environment_config import VenvEnvironment
from llama_wizard.errors import UserError
from llama_wizard.installation import torch_choice
from llama_wizard.installation.torch_builds import INDEX_VARIABLE
from support.package_index import PackageIndex, wheel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RADEON = hardware.Gpu("Radeon", (11, 0), 24 * 2**30, 24 * 2**30, "6.12", "rocm", architecture="gfx1100")
H100 = hardware.Gpu("H100", (9, 0), 80 * 2**30, driver="580.65")
# A project that needs no build tools: its back end hands over a wheel that is already made.
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import pathlib, shutil
def build_editable(folder, *_, **__):
    return pathlib.Path(shutil.copy(next(pathlib.Path().glob("*.whl")), folder)).name
build_wheel = build_editable
"""


@pytest.fixture
def index(monkeypatch):
    with PackageIndex() as index:
        index.publish("torch", "2.13.0", ["triton==3.7.1"])
        for version in ("3.7.1", "3.9.0"):
            index.publish("triton", version)
        for version in ("1.0", "2.0"):
            index.publish("filelock", version)
        index.publish("filelock", "1.0", build="rocm7.2")  # its copies of other packages lag behind
        index.publish("triton-rocm", "3.7.1", build="rocm7.2")
        index.publish("torch", "2.13.0+rocm7.2", ["triton-rocm==3.7.1", "filelock"], "rocm7.2")
        index.publish("torch", "2.13.0+rocm7.9", build="rocm7.9", tag="cp39-cp39-win_amd64")
        version_file = {"torch/version.py": "__version__ = '2.13.0+cpu'"}
        index.publish("torch", "2.13.0+cpu", build="cpu", files=version_file)
        index.become_the_only_index(monkeypatch)
        monkeypatch.setenv("PATH", f"{Path(find_uv_bin()).parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(shutil, "disk_usage", lambda path: mock.Mock(free=2**40))
        yield index


def build(folder, monkeypatch, installer, card):
    """What was installed, with the stand-ins in place of our own requirements."""
    monkeypatch.setattr(hardware, "gpus", lambda: [card])
    monkeypatch.setattr(Recipe, "requirements", ["torch>=2.11", "filelock"])
    monkeypatch.setattr(Recipe, "pins", {"torch": "2.13.0", "filelock": "2.0"})
    monkeypatch.setenv("PIP_COMPILE", "0")
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "0")
    settings = VenvEnvironment(installer=installer)
    run_steps(VenvBuilder(Recipe(settings, "reference"), folder, settings).steps(folder), folder / "log", mock.Mock())
    pins = parse_pins((folder / LOCK_FILE).read_text())
    return {name: version for name, version in pins.items() if name not in ("pip", "setuptools")}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has several builds.")
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_rocm_keeps_its_torch_and_gets_its_triton(index, tmp_path, monkeypatch, installer):
    installed = build(tmp_path, monkeypatch, installer, RADEON)
    assert installed == {"torch": "2.13.0+rocm7.2", "triton-rocm": "3.7.1", "filelock": "2.0"}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has several builds.")
def test_with_only_pypi_a_card_gets_its_build_and_not_a_cpu_wheel_on_disk(index, tmp_path, monkeypatch):
    name, content = wheel("torch", "2.13.0+cpu")
    (tmp_path / name).write_bytes(content)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv(INDEX_VARIABLE, f"{index.url}/whl/blocked")
    assert torch_choice.choose("2.13.0", "auto", [], torch_choice.Target()).requirement == "torch==2.13.0+cpu"
    assert build(tmp_path, monkeypatch, "uv", H100) == {"torch": "2.13.0", "triton": "3.7.1", "filelock": "2.0"}


@pytest.mark.skipif(sys.platform != "linux" or bool(hardware.gpus()), reason="This is about a Linux with no card.")
def test_the_readmes_set_up_takes_the_cpu_build_once_and_names_a_conflict(index, tmp_path):
    for folder in ("core", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    files = {"pyproject.toml": PYPROJECT, "backend.py": BACKEND, "setup.py": "", "constraints.txt": "torch==2.13.0\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    name, content = wheel("project", "1.0", ["torch>=2.11", "filelock>=2"])
    (tmp_path / name).write_bytes(content)

    def set_up():
        # With -S it sees no installed package, as on a user's machine.
        return subprocess.run([sys.executable, "-S", tmp_path / "scripts/bootstrap.py"], capture_output=True, text=True)

    first = set_up()
    assert first.returncode == 0 and not first.stdout, first.stderr
    assert "torch 2.13.0+cpu is a download of about" in first.stderr
    assert list(tmp_path.glob(".venv/lib/*/site-packages/torch-2.13.0+cpu.dist-info"))

    (tmp_path / "constraints.txt").write_text("torch==2.13.0\nfilelock==1.0\n")
    second = set_up()
    assert second.returncode and "conflict" in second.stderr.splitlines()[-1] and "download of" not in second.stderr


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize(
    ("pin", "is_reachable", "cause"),
    [
        ("triton==3.9.0", True, "named above conflict"),
        ("torch==2.14.0", True, "no wheel of torch==2.14.0 for this system and Python"),
        ("torch==2.13.0", False, "Check the network"),
    ],
)
def test_a_failure_names_its_real_cause(index, tmp_path, monkeypatch, installer, pin, is_reachable, cause):
    if pin == "torch==2.14.0":
        index.publish("torch", "2.14.0", tag="cp39-cp39-win_amd64")
    (tmp_path / "pins").write_text(pin)
    monkeypatch.setenv("PIP_RETRIES", "1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    program = [sys.executable, "-m", "pip"] if installer == "pip" else [find_uv_bin(), "pip"]
    command = [*program, "install", "--target", tmp_path / "target", "-c", tmp_path / "pins", "torch>=2.11"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if not is_reachable:
            command += ["--index-url", f"http://127.0.0.1:{closed.getsockname()[1]}"]
            monkeypatch.delenv("UV_DEFAULT_INDEX")
        with pytest.raises(UserError) as caught:
            run_steps([Step("Installing", [command])], tmp_path / "log", mock.Mock())
    assert cause in caught.value.fix, caught.value
