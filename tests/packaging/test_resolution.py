"""The README's installs, resolved against PyPI alone. uv reads only metadata, and none of pip's settings."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from uv import find_uv_bin

from llama_wizard.distributions.build.recipe import parse_pins
from llama_wizard.installation.systems import OLDEST_GLIBC, OLDEST_MACOS, PYTHONS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PINS = (ROOT / "constraints.txt").read_text()
LINUX, LINUX_ON_ARM = (f"{processor}-manylinux_2_{OLDEST_GLIBC[1]}" for processor in ("x86_64", "aarch64"))
PURE_PYTHON_WITHOUT_WHEELS = ("rouge-score", "sqlitedict", "word2number")  # only for development


def resolve(system, python, *options, pins=PINS):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    variables["MACOSX_DEPLOYMENT_TARGET"] = "{}.{}".format(*OLDEST_MACOS)
    command = [find_uv_bin(), "pip", "compile", "pyproject.toml", "--constraint", "-", "--no-config", "--no-annotate"]
    command += ["--python", sys.executable, "--python-platform", system, "--python-version", python]
    command += ["--only-binary", ":all:", *options]
    return subprocess.run(command, cwd=ROOT, env=variables, input=pins, capture_output=True, text=True)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("system", [LINUX, LINUX_ON_ARM, "aarch64-apple-darwin"])
def test_every_supported_system_has_wheels_of_the_pins(system, python):
    """Development needs all that a user needs, so this covers both scripts."""
    sources = [f"--no-binary={name}" for name in PURE_PYTHON_WITHOUT_WHEELS]
    answer = resolve(system, python, "--extra", "dev", *sources)
    assert answer.returncode == 0, answer.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is only on Linux.")
def test_the_kernels_are_tested_on_the_triton_that_users_get():
    without_our_pin = PINS.replace("\ntriton==", "\n# triton==")
    answer = resolve(LINUX, PYTHONS[0], pins=without_our_pin)
    assert parse_pins(answer.stdout)["triton"] == metadata.version("triton"), answer.stderr
    assert "No solution found" in resolve(LINUX, PYTHONS[0], pins=f"{without_our_pin}triton==3.6.0\n").stderr
