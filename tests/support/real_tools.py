"""Real outside programs for the slow tests. A missing one skips its test, but fails it in CI."""

import os
import shutil
import subprocess

import pytest

from llama_wizard.distributions import tools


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


def from_conda_forge(prefix, package):
    """The folder of its programs."""
    call(conda_tool(), "create", "--yes", "--prefix", prefix, "--override-channels", "-c", "conda-forge", package)
    return prefix / "bin"
