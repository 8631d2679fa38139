"""Each environment is really built, once, and then answers on the vector FP8 kernel."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from uv import find_uv_bin

from llama_wizard.distributions import store
from llama_wizard.distributions.build import environments, own_package
from llama_wizard.distributions.file.answers import with_answers
from support.cli import FRANCE, PROGRAM, VECTOR_FP8, environment, llama, spawn
from support.distributions import chat, remote_file, running, write_file
from support.models import SMOL
from support.real_tools import call, conda_tool, kept, need, need_programs

pytestmark = pytest.mark.slow

PROVIDER = {"model": SMOL, "quantization": "fp8", "device": "cpu", "max_seq_len": 512}
DIGEST = "from llama_wizard.distributions.build import own_package; print(own_package.digest())"


def install_and_start(file):
    assert VECTOR_FP8.search(llama("install", file).err)
    assert "Nothing to do" in llama("install", file).err
    build = environments.current("demo")
    assert build.pins()["transformers"] == metadata.version("transformers") and "pytest" not in build.pins()
    assert VECTOR_FP8.search(llama("start", "demo").err)
    llama("run", "demo", "Hi", "--max-tokens", 1)  # the weights are mapped, and take memory only once they are read
    report = running()
    assert (report["state"], report["device"]) == ("ready", "cpu") and report["memory_bytes"] > 130 * 2**20
    return build, report


def attach_and_stop(report):
    attached = llama("run", "demo", FRANCE, "--temperature", 0, "--max-tokens", 12)
    assert "Paris" in attached.out and "Using the running server" in attached.err
    llama("stop", "demo")
    assert llama("ps", "--json").json() == []
    with pytest.raises(ConnectionError):
        chat(report["url"])


@pytest.mark.parametrize("kind", ["venv", "conda"])
def test_a_prefix_from_yaml_to_removal(kind, tmp_path, smol_folder, monkeypatch):
    """uv fills the venv, in a fraction of pip's time. The conda prefix and the bundle cover torch under pip."""
    monkeypatch.setenv("PIP_COMPILE", "0")  # most of torch is never imported
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "0")
    monkeypatch.setenv("PATH", f"{Path(find_uv_bin()).parent}{os.pathsep}{os.environ['PATH']}")
    if kind == "conda":
        conda_tool()
    settings = {"type": "venv", "installer": "uv"} if kind == "venv" else kind
    build, report = install_and_start(write_file(tmp_path, settings, **PROVIDER))
    python = psutil.Process(report["pid"]).cmdline()[0]
    assert python.startswith(str(build.folder)) and call(python, "-I", "-c", DIGEST).strip() == own_package.digest()
    assert "Paris" in chat(report["url"])[1]
    if kind == "conda":
        assert re.search(r"^python=3\.\d+\.\d+=", (build.folder / "conda.lock").read_text(), re.MULTILINE)
    else:
        measured = spawn("bench", "demo", "--json", "--rounds", 1, "--no-quality", "--max-seq-len", 64).json()
        assert VECTOR_FP8.match(measured["summary"])
    attach_and_stop(report)
    llama("rm", "demo", "--yes")
    assert not store.folder_of("demo").exists()


def test_pip_builds_a_remote_provider_without_torch(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("PIP_COMPILE", "0")
    llama("install", remote_file(tmp_path, upstream, "venv"))
    assert environments.current("demo").pins().keys().isdisjoint({"torch", "transformers", "numpy"})
    assert llama("run", "demo", "Hi").out == "Paris\n"


def make_base_archive(path):
    with tempfile.TemporaryDirectory() as root:
        Path(root).chmod(0o755)
        call("debootstrap", "--variant=minbase", "--include=python3,python3-venv,ca-certificates", "bookworm", root)
        call("tar", "--create", "--file", path, "--exclude", "*.deb", "--directory", root, ".")


@pytest.fixture
def podman(tmp_path):
    """An engine with storage of its own, and a base image that needs no registry."""
    need_programs("podman", "runc", "debootstrap", "tar", "unshare", "ip", "iptables")
    need(os.geteuid() == 0, "debootstrap needs root.")
    command = [
        "podman",
        "--runtime",
        "runc",
        "--root",
        str(tmp_path / "storage"),
        "--runroot",
        f"/run/{tmp_path.name}-{os.getpid()}",
    ]
    call(*command, "import", kept("bookworm.tar", make_base_archive), "localhost/base")
    yield command
    call(*command, "rm", "--all", "--force")
    call(*command, "rmi", "--all", "--force")
    subprocess.run(["umount", "--quiet", tmp_path / "storage" / "overlay"])
    shutil.rmtree(command[-1], ignore_errors=True)


def test_an_image_from_yaml_to_removal(podman, tmp_path, smol_folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hush")
    monkeypatch.setenv("PIP_TRUSTED_HOST", "hush.invalid")
    monkeypatch.setenv("PIP_COMPILE", "0")
    limits = ["--network=host", "--ulimit", "nofile=4096:4096", "--ulimit", "nproc=4096:4096"]
    limits += ["--env", "PYTHONPYCACHEPREFIX=/data/bytecode"]  # or each start would compile torch's modules again
    settings = {"engine": "podman", "base_image": "localhost/base", "engine_args": podman[1:], "run_args": limits}
    docker = {"type": "docker", **settings, "build_args": ["--network=host", "--pull-never"]}
    build, report = install_and_start(write_file(tmp_path, docker, **PROVIDER))
    key = llama("show", "demo", "--key").out.strip()
    assert chat(report["url"], "wrong")[0] == 401 and "Paris" in chat(report["url"], key)[1]
    assert not any(key in " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    assert not any(key.encode() in path.read_bytes() for path in store.folder_of("demo").rglob("*") if path.is_file())

    inside = [*podman, "exec", report["container"]]
    assert (
        call(*inside, "id", "-u").strip() == "10001"
        and call(*inside, "python", "-c", DIGEST).strip() == own_package.digest()
    )
    assert call(*inside, "sh", "-c", "command -v cc; cat /etc/pip.conf; true") == ""
    call(*podman, "healthcheck", "run", report["container"])
    assert "hush" not in call(*podman, "inspect", build.image.tag, report["container"])

    attach_and_stop(report)

    # The published port, on a bridge inside a network namespace of our own, and with the key that we give.
    store.save(with_answers(store.load("demo"), {"environment": {**docker, "run_args": limits[1:]}}))
    script = 'ip link set lo up && "$@" start demo && "$@" show demo --key'
    script += ' && "$@" run demo Hi --max-tokens 1; "$@" stop demo'
    said = spawn(
        *PROGRAM, program=["unshare", "--net", "sh", "-c", script, "sh"], env=environment(LLAMA_API_KEY="mine")
    )
    assert said.out.startswith("mine\n") and "Using the running server" in said.err

    llama("rm", "demo", "--yes")
    assert [image["Names"] for image in json.loads(call(*podman, "images", "--all", "--format", "json"))] == [
        ["localhost/base:latest"]
    ]
    assert call(*podman, "ps", "--all", "--quiet") + call(*podman, "volume", "ls", "--quiet") == ""


def test_a_bundle_installs_and_answers_with_only_loopback(tmp_path, smol_folder):
    need_programs("unshare", "ip")
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    need(subprocess.run([*isolated, "true"]).returncode == 0, "This user can't make a network namespace.")
    llama("export", write_file(tmp_path, **PROVIDER), "--format", "bundle", "--output", tmp_path / "demo.tar")

    # Nor does that machine have our caches, or pip's settings.
    variables = {key: value for key, value in environment().items() if not key.startswith(("PIP_", "HF_"))}
    variables |= {"HF_HOME": str(tmp_path / "empty"), "PIP_CONFIG_FILE": os.devnull, "PIP_NO_CACHE_DIR": "1"}
    variables["PIP_COMPILE"] = "0"
    script = 'ip link set lo up && "$@" install demo.tar && "$@" run demo "$0" --temperature 0 --max-tokens 12'
    done = subprocess.run(
        [*isolated, "sh", "-c", script, FRANCE, *PROGRAM],
        cwd=tmp_path,
        env=variables,
        input="",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Paris" in done.stdout and VECTOR_FP8.search(done.stderr), done.stderr
    assert environments.current("demo").type == "venv" and store.load("demo").provider.model == SMOL
    llama("rm", "demo", "--yes")
    (tmp_path / "demo.tar").unlink()
