import os
import sys
from importlib import metadata

import pytest

from llama_wizard.distributions import store
from llama_wizard.installation import torch_choice
from llama_wizard.wizard.actions import serving
from support.upstream import Upstream


@pytest.fixture(autouse=True)
def _stop_servers(home):
    yield
    for name in store.names():
        serving.stop(name)


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


@pytest.fixture
def indexes(monkeypatch):
    """Answers in place of pip which builds of the running torch exist: the user's own, and PyTorch's."""
    release = metadata.version("torch").partition("+")[0]
    own, theirs = [release], [f"{release}+{build}" for build in ("cpu", "cu126", "cu130", "rocm7.1", "rocm7.2")]
    monkeypatch.setattr(torch_choice, "offered_versions", lambda _, index=None: own + theirs if index else own)
    return own, theirs


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Empties the PATH, and puts scripts there in place of outside tools."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", os.fspath(folder))
    for variable in ("CONDA_EXE", "MAMBA_EXE"):
        monkeypatch.delenv(variable, raising=False)

    def add(name, script, python=False):
        (folder / name).write_text(f"#!{sys.executable if python else '/bin/sh'}\n{script}\n")
        (folder / name).chmod(0o755)
        return folder / name

    return add
