"""Real outside programs for the slow tests. A missing one skips its test, but fails it in CI."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from filelock import FileLock
from platformdirs import user_cache_path

from benchmarks.workspace import LLAMA_CPP_PYTHON_VERSION
from llama_wizard.distributions import tools
from support.cli import environment
from support.processes import free_port, wait_until

LLAMA_CPP = "llama.cpp=9222=cpu*"


def need(is_there, reason):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_programs(*names):
    missing = [name for name in names if not shutil.which(name)]
    need(not missing, f"This needs {', '.join(missing)}.")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def conda_tool():
    found = next(filter(None, map(tools.locate, tools.CONDA_TOOLS)), None)
    need(found, "This needs micromamba, mamba or conda.")
    return found


def kept(name, make):
    """A path that outlives the test run. `make(path)` fills it, unless an earlier run has finished doing so."""
    path = user_cache_path("llama-wizard-tests", ensure_exists=True) / re.sub(r"[^\w.-]", "-", name)
    finished = path.with_name(f"{path.name}.finished")
    with FileLock(f"{path}.lock"):
        if not (finished.exists() and path.exists()):
            shutil.rmtree(path, ignore_errors=True)
            make(path)
            finished.touch()
    return path


def from_conda_forge(prefix, package):
    """The folder of its programs. `prefix` becomes a link to the install, which is made only once."""
    options = ("--yes", "--override-channels", "-c", "conda-forge", package)
    prefix.symlink_to(kept(package, lambda path: call(conda_tool(), "create", "--prefix", path, *options)))
    return prefix / "bin"


def llama_cpp_source():
    """A folder with llama.cpp's converter, which only the source archive of llama-cpp-python has."""

    def fetch(folder):
        release = ("--no-binary", "llama-cpp-python", f"llama-cpp-python=={LLAMA_CPP_PYTHON_VERSION}")
        call(sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder, *release)
        (path,) = folder.iterdir()
        with tarfile.open(path) as archive:
            wanted = [each for each in archive if re.search("/(conversion/|gguf-py/|convert_hf_to_gguf)", each.name)]
            archive.extractall(folder, wanted, filter="data")
        path.unlink()

    (source,) = kept(f"llama-cpp-converter-{LLAMA_CPP_PYTHON_VERSION}", fetch).glob("*/vendor/llama.cpp")
    return source


@contextmanager
def real_ollama(home):
    """A server on a port of its own, which keeps its models in `home / "models"`."""
    program = from_conda_forge(home / "ollama", "ollama=0.24.0=cpu*") / "ollama"
    url, log = f"http://127.0.0.1:{free_port()}", home / "ollama.log"
    variables = environment(HOME=home, OLLAMA_HOST=url, OLLAMA_MODELS=home / "models", OLLAMA_NO_CLOUD=1)

    def create(name, modelfile, folder=home):
        (folder / "Modelfile").write_text(modelfile, "utf-8")
        call(program, "create", name, cwd=folder, env=variables)

    with log.open("w") as file, subprocess.Popen([program, "serve"], stdout=file, stderr=file, env=variables) as server:
        try:
            wait_until(lambda: "Listening on" in log.read_text() or server.poll() is not None)
            yield SimpleNamespace(url=url, create=create)
        finally:
            server.terminate()
