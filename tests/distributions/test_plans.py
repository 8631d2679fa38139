"""What a build would run, read from `--dry-run` and from exports."""

import shlex
import shutil
import sys
import sysconfig
import tempfile
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml
from packaging import tags

from llama_wizard import hardware
from llama_wizard.distributions import tools
from llama_wizard.distributions.build import own_package
from llama_wizard.distributions.build.pip_settings import PipSettings
from llama_wizard.distributions.build.prerequisites import unavailable_reason
from llama_wizard.distributions.build.recipe import Recipe
from llama_wizard.distributions.build.steps import Step, run_steps
from llama_wizard.distributions.environment_config import DockerEnvironment
from llama_wizard.distributions.file.answers import from_answers, with_answers
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.installation.torch_builds import index_url
from llama_wizard.providers.reference.kernels.machine import this_machine
from support.cli import llama
from support.distributions import remote_file, write_file

TORCH = metadata.version("torch").partition("+")[0]


@pytest.fixture(autouse=True)
def cards(monkeypatch, indexes):
    found = []
    monkeypatch.setattr(hardware, "gpus", lambda: found)
    return found


def card(*capability, cuda=13):
    return hardware.Gpu("Card", capability, 80 * 2**30, driver_cuda=cuda)


def amd_card(architecture, gibibytes):
    return hardware.Gpu("Card", (11, 0), gibibytes * 2**30, gibibytes * 2**30, "6", "rocm", architecture=architecture)


def plan(file, *flags, code=0):
    return llama("install", file, "--dry-run", *flags, code=code)


def recipe(provider="reference", **environment):
    return Recipe.of(
        from_answers({"model": "a/b", "provider": provider, "environment": {"type": "venv", **environment}})
    )


def test_only_the_providers_packages_are_taken_at_their_running_versions():
    assert recipe().pins["transformers"] == metadata.version("transformers") and recipe().pins["torch"] == TORCH
    assert recipe("remote").pins.keys().isdisjoint({"torch", "transformers", "numpy", "pytest", "llama-wizard"})
    changed = recipe(packages=["torch==2.11.0", "numpy<2"])
    assert changed.pins["torch"] == "2.11.0" and "numpy" not in changed.pins
    assert changed.fingerprint != recipe().fingerprint != recipe("remote").fingerprint


@pytest.mark.parametrize(
    ("capability", "cuda", "device", "build"),
    [
        (None, 0, "auto", "cpu"),
        ((9, 0), 13, "cpu", "cpu"),
        ((9, 0), 13, "auto", "cu130"),
        ((8, 6), 12, "auto", "cu126"),
        ((7, 0), 13, "cuda", "cu126"),
        ((12, 0), 12, "auto", None),
        ((8, 0), 11, "auto", None),
    ],
)
def test_torch_follows_the_card_and_its_driver(cards, capability, cuda, device, build):
    cards += [card(*capability, cuda=cuda)] if capability else []
    image = Recipe(DockerEnvironment(), "reference", device)
    if build:
        assert image.torch_build == image.choose_torch().build == build
    else:
        with pytest.raises(MachineError, match="Update the NVIDIA driver"):
            image.choose_torch()


def test_built_in_graphics_get_the_cpu_build_unless_rocm_is_already_running(cards, monkeypatch):
    cards.append(amd_card("gfx1103", 8))
    assert Recipe(DockerEnvironment(), "reference").choose_torch().build == "cpu"
    assert this_machine(uses_our_torch=False).gpus == ()
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: f"{TORCH}+rocm7.1" if name == "torch" else version(name))
    assert Recipe(DockerEnvironment(), "reference").choose_torch().build == "rocm7.1"


def test_exports_keep_rocms_pin_and_index_in_every_step(cards, tmp_path, tiny_llama):
    cards.append(amd_card("gfx1100", 24))
    pin, index = f"torch=={TORCH}+rocm7.2", f"--extra-index-url {index_url('rocm7.2')}"
    llama("export", tiny_llama, "--format", "docker", "--output", tmp_path / "image")
    installs = [line for line in (tmp_path / "image/Dockerfile").read_text().splitlines() if "constraints.txt " in line]
    assert [line.endswith(index) for line in installs if "pip install" in line] == [True, True]
    assert pin in (tmp_path / "image/constraints.txt").read_text().split()
    llama("export", tiny_llama, "--format", "conda", "--output", tmp_path / "conda")
    *_, packages = yaml.safe_load((tmp_path / "conda/environment.yml").read_text())["dependencies"]
    assert {pin, index} <= set(packages["pip"])


@pytest.mark.skipif(sys.platform != "linux", reason="Only there is PyPI's build the large one.")
def test_pypis_build_is_announced_and_needs_its_own_room(indexes, tmp_path, tiny_llama, monkeypatch):
    indexes[1].clear()
    file, free = write_file(tmp_path, "venv", model=tiny_llama), {}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free.get(str(path), 2**40)))
    script = plan(file).out
    assert "PyPI's build is taken" in script and "download of about 3.0 GiB" in script and "index-url" not in script
    free[tempfile.gettempdir()] = 2**30
    assert "TMPDIR" in plan(file, code=3).err
    free[str(tmp_path)] = 5 * 2**30
    assert "about 10.0 GiB" in plan(file, code=3).err


@pytest.mark.parametrize("platform", ["macosx-15.3-arm64", "macosx-15-arm64", "macosx-10.13-universal2"])
def test_our_wheel_has_a_tag_that_pip_takes_on_macos(monkeypatch, platform):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: platform)
    assert own_package.wheel_name().removesuffix(".whl").rpartition("-")[2] in tags.mac_platforms((15, 3), "arm64")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "venv", "base_image": "x"}, "Unknown key"),
        ({"type": "venv", "python": "3.9"}, "3.11 or newer"),
        ({"type": "venv", "packages": ["Llama_Wizard"]}, "running llama-wizard"),
        *(({"type": "venv", "packages": [f"torch{v}"]}, "one release") for v in ("<2.12", "==2.*", "==2.12.0+cu126")),
        ({"type": "venv", "packages": ["--index-url=x"]}, "not a requirement"),
        ({"type": "conda", "packages": ["a @ https://me:hush@x/a.whl"]}, "pip's own settings"),
        ({"type": "docker", "base_image": "x AS y"}, "not an image's name"),
        ({"type": "docker", "run_args": "'open"}, "No closing quotation"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(BadInputError, match=message) as caught:
        from_answers({"model": "a/b", "environment": settings})
    assert "hush" not in str(caught.value)


def test_flags_keep_the_settings_that_still_apply():
    image = from_answers({"model": "a/b", "environment": "{type: docker, base_image: mine}", "api_key": "${env.A}"})
    assert with_answers(image, {"environment": "Docker"}) == image
    remote = with_answers(image, {"provider": "remote", "provider_api_key": "${env.B}"})
    assert (remote.provider.api_key, remote.server.api_key) == ("${env.B}", "${env.A}")
    assert with_answers(remote, {"provider": "reference"}) == image


@pytest.mark.parametrize(
    "environment", ["conda", "docker", {"type": "venv", "installer": "uv"}, {"type": "venv", "python": "3.99"}]
)
def test_a_missing_tool_is_found_before_anything_is_saved(stand_in, tmp_path, tiny_llama, home, environment):
    assert "on the PATH" in llama("install", write_file(tmp_path, environment, model=tiny_llama), code=3).err
    assert not home.exists()


def test_so_is_a_small_disk(tmp_path, tiny_llama, home, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    assert "1 MiB is free" in llama("install", write_file(tmp_path, "venv", model=tiny_llama), code=3).err
    assert not home.exists()


def test_an_engine_that_does_not_work_is_passed_over_or_named(stand_in, tmp_path, tiny_llama):
    assert unavailable_reason("docker") == "needs docker or podman"
    stand_in("docker", "echo 'Cannot connect to the daemon' >&2; exit 1")
    file = write_file(tmp_path, "docker", model=tiny_llama)
    assert "Cannot connect to the daemon" in plan(file, code=3).err
    podman = stand_in("podman", "echo podman version 5.1")
    assert f"{podman} build" in plan(file).out
    conda, container, _ = tools.report()
    assert container == tools.ToolStatus("container", "podman", "5.1") and "Install micromamba" in conda.fault


def test_conda_gets_a_prefix_of_our_own_and_a_dry_run_changes_nothing(
    stand_in, tmp_path, tiny_llama, home, monkeypatch
):
    conda = stand_in("conda", "exit 1")
    monkeypatch.setenv("CONDA_PREFIX", "/opt/conda")
    script = plan(write_file(tmp_path, "conda", model=tiny_llama)).out
    assert f"{conda} create --yes --prefix {home}/distributions/demo/builds/" in script and "/opt/conda" not in script
    assert "--override-channels --channel conda-forge" in script and not home.exists()
    installs = [shlex.split(line) for line in script.splitlines() if " install " in line]
    assert f"torch=={TORCH}+cpu" in installs[0] and not any("llama-wizard" in words for words in installs)


@pytest.mark.parametrize(("engine", "gpus"), [("docker", "--gpus all"), ("podman", "--device nvidia.com/gpu=all")])
def test_a_container_gets_its_mounts_devices_port_and_key(
    stand_in, tmp_path, tiny_llama, cards, monkeypatch, engine, gpus
):
    stand_in(engine, f"echo {engine}")
    monkeypatch.setenv("MY_KEY", "sk-hush")
    model = shutil.copytree(tiny_llama, tmp_path / "a, 'b'")
    file = write_file(tmp_path, "docker", {"port": 9000, "api_key": "${env.MY_KEY}"}, model=model)
    assert gpus not in plan(file).out
    cards.append(card(9, 0))
    script = plan(file).out
    run = script.splitlines()[-1]
    assert all(part in run for part in (gpus, "--shm-size", "--publish 127.0.0.1:9000:9000", "--env MY_KEY "))
    assert f'type=bind,"source={model}","target=/models/model/{model.name}",readonly' in shlex.split(run)
    assert "hush" not in script and "HF_TOKEN" not in script


def test_a_container_cannot_reach_this_machines_loopback(stand_in, tmp_path, upstream):
    stand_in("docker", "")
    assert "the container itself" in plan(remote_file(tmp_path, upstream, "docker"), code=2).err
    shared = plan(remote_file(tmp_path, upstream, {"type": "docker", "run_args": "--network host"})).out
    assert "--publish" not in shared and "--env LLAMA_WIZARD_SERVER_KEY" in shared


def test_an_exported_context_holds_no_secret_and_no_path_of_ours(tmp_path, tiny_llama, monkeypatch):
    wheels, output = tmp_path / "wheels", tmp_path / "context"
    wheels.mkdir()
    names = [f"torch-{TORCH}+{build}-cp311-cp311-linux_x86_64.whl" for build in ("cpu", "cu126")]
    for name in (*names, "other-1.0-py3-none-any.whl"):
        (wheels / name).touch()
    settings = {"PIP_INDEX_URL": "https://me:hush@index.example", "PIP_FIND_LINKS": str(wheels), "HF_TOKEN": "hush"}
    for variable, value in settings.items():
        monkeypatch.setenv(variable, value)
    assert "index-url = https://me:hush@index.example\n" in PipSettings.read().config_text()

    model = shutil.copytree(tiny_llama, tmp_path / "$weights")
    llama("export", write_file(tmp_path, model=model), "--format", "docker", "--output", output)
    assert [path.name for path in output.glob("wheels/*.whl")] == names[:1]
    for path in filter(lambda path: path.is_file() and path.name != "compose.yaml", output.rglob("*")):
        assert b"hush" not in path.read_bytes() and bytes(tmp_path) not in path.read_bytes(), path
    assert list(output.glob("source/providers/reference/kernels/cpu/csrc/*.c")) and not list(output.rglob("*.so"))
    assert (
        llama("validate", output / "distribution.yaml", "--json").json()["provider"]["model"]
        == "/models/model/$weights"
    )
    service = yaml.safe_load((output / "compose.yaml").read_text())["services"]["llama"]
    assert service["ports"] == ["127.0.0.1:8321:8321"] and service["volumes"][1]["source"] == f"{tmp_path}/$$weights"
    assert service["environment"]["LLAMA_API_KEY"].startswith("${LLAMA_API_KEY:?")
    assert service["environment"]["LLAMA_WIZARD_GPU_KERNEL"] is None
    assert "exists already" in llama("export", model, "--format", "docker", "--output", output, code=2).err


@pytest.mark.parametrize(("output", "file"), [("out", "out/environment.yml"), ("out/env.yml", "out/env.yml")])
def test_a_conda_file_installs_the_sources_beside_it(tmp_path, tiny_llama, output, file):
    llama("export", tiny_llama, "--format", "conda", "--output", tmp_path / output)
    *_, packages = yaml.safe_load((tmp_path / file).read_text())["dependencies"]
    assert f"torch=={TORCH}" in packages["pip"] and (tmp_path / "out" / packages["pip"][-1] / "setup.py").exists()


def test_a_login_in_an_address_reaches_neither_the_log_nor_the_screen(tmp_path):
    step = Step("Trying", [["echo", "https://me:p@ss@example.com/simple"]])
    run_steps([step], tmp_path / "log", mock.Mock())
    shown = "echo https://***@example.com/simple"
    assert (step.shown(), (tmp_path / "log").read_text()) == (shown, f"# Trying\n$ {shown}\n{shown[5:]}\n")
