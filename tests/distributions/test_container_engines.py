"""What Docker and Podman must have. Stand-ins answer `info` as the real engines do."""

import json
import shlex
import shutil

import pytest

from llama_wizard import hardware
from llama_wizard.distributions.build import container_engines
from llama_wizard.distributions.build.pip_settings import PipSettings
from support.cli import llama
from support.distributions import write_file

pytestmark = pytest.mark.usefixtures("indexes")

H100 = hardware.Gpu("H100", (9, 0), 80 * 2**30, driver="580.65")


@pytest.fixture
def engine(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(container_engines, "CDI_FOLDERS", [tmp_path / "cdi"])
    monkeypatch.setattr(PipSettings, "read", lambda: PipSettings({}))  # saves starting pip

    def add(name="Docker", version="28.2.2", has_buildx=True, cards=(), **info):
        monkeypatch.setattr(hardware, "gpus", lambda: list(cards))
        monkeypatch.setattr(hardware, "nvidia_gpus", lambda: list(cards))
        answers = {
            "--version": f"echo {name} version {version}",
            "info": f"echo {shlex.quote(json.dumps({'ID': 'x', **info}))}",
            "buildx": f"exit {int(not has_buildx)}",
        }
        stand_in(name.lower(), f'case "$1" in {"".join(f"{ask}) {reply};; " for ask, reply in answers.items())}esac')

    return add


@pytest.fixture
def file(tmp_path, tiny_llama):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "config.json").chmod(0o600)
    return write_file(tmp_path, "docker", model=model)


def run_command(file, *flags):
    return llama("install", file, "--dry-run", *flags).out.splitlines()[-1]


@pytest.mark.parametrize(
    ("facts", "fix"),
    [
        ({"has_buildx": False}, "apt install docker-buildx"),
        ({"DockerRootDir": "/var/snap/docker/common/var-lib-docker"}, "docs.docker.com/engine/install"),
        ({"cards": [H100], "Runtimes": {"runc": {}}}, "container-toolkit/) and restart Docker"),
        ({"cards": [H100], "name": "podman"}, "nvidia-ctk cdi generate"),
        ({"SecurityOptions": ["name=userns"]}, "chmod -R o+rX"),
    ],
)
def test_what_is_missing_is_named_before_anything_is_saved_or_fetched(engine, file, home, facts, fix):
    engine(**facts)
    assert fix in " ".join(llama("install", file, code=3).err.split()) and not home.exists()


@pytest.mark.parametrize(
    "facts",
    [
        {"version": "20.10.24+dfsg1", "has_buildx": False},  # BuildKit was still built in
        {"cards": [H100], "Runtimes": {"nvidia": {}}},
        {"cards": [H100], "OperatingSystem": "Docker Desktop"},
    ],
)
def test_an_engine_that_has_what_it_needs_passes(engine, file, facts):
    engine(**facts)
    assert ("--gpus all" in run_command(file)) == ("cards" in facts)


def test_the_toolkit_is_found_and_the_cpu_needs_none(engine, file, stand_in, tmp_path):
    engine(cards=[H100])
    assert "--gpus" not in run_command(file, "--device", "cpu")
    stand_in("nvidia-container-runtime-hook", "")
    assert "--gpus all" in run_command(file)
    engine("podman", cards=[H100])
    (tmp_path / "cdi").mkdir()
    (tmp_path / "cdi" / "nvidia.yaml").write_text("kind: nvidia.com/gpu\n")
    assert "nvidia.com/gpu=all" in run_command(file, "--environment", "{type: docker, engine: podman}")


def test_rootless_docker_runs_as_the_owner_of_the_weights(engine, file):
    engine(SecurityOptions=["name=seccomp,profile=builtin", "name=rootless"])
    assert "--user 0:0" in run_command(file)


def test_all_our_settings_reach_a_container_but_its_home_is_its_own(engine, file, monkeypatch):
    engine()
    for name in ("LLAMA_WIZARD_GPU_KERNEL", "LLAMA_WIZARD_ANY_LATER_ONE", "HIP_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "torch")
        assert f"--env {name} " in run_command(file)
    assert "LLAMA_WIZARD_HOME" not in run_command(file)
