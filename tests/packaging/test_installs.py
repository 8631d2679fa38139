"""Installs outside the checkout. Each builds from a copy, since building in place would break an editable install."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support.cli import FRANCE, VECTOR_FP8, environment, lines, spawn
from support.models import SMOL

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def call(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in filter(None, call("git", "ls-files", "-z", cwd=ROOT).split("\0")):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    return copy


def pip_install(folder, *arguments, **variables):
    """Into a new environment that borrows our dependencies, and so downloads nothing."""
    prefix = folder / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    # Python reads no .pth file inside a folder added this way, so our editable install stays out.
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
    call(python, "-m", "pip", "install", *options, *arguments, cwd=folder, **variables)
    return prefix, python, packages


def install(requirement, folder, **variables):
    """Returns the new `llama`."""
    prefix, python, packages = pip_install(folder, requirement, **variables)
    shutil.rmtree(folder / "source")

    location = call(python, "-c", "import llama_wizard; print(llama_wizard.__file__)", cwd=folder)
    assert Path(location.strip()) == packages / "llama_wizard" / "__init__.py"
    assert call(prefix / "bin" / "llama-wizard", "--version", cwd=folder).startswith("llama-wizard ")
    return prefix / "bin" / "llama"


def start_up_of_first_answer(llama, folder):
    spawn("setup", "demo", "--yes", stdin=lines(SMOL, "fp8", "", 4096, 1), program=[llama], cwd=folder)
    answer = spawn("run", "demo", FRANCE, "--temperature", 0, program=[llama], cwd=folder)
    assert "Paris" in answer.out
    return answer.err


def test_a_wheel_built_from_the_sdist(source, tmp_path, smol_folder):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source, cwd=tmp_path)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if ".dist-info/" not in name} == {"llama_wizard"}
    llama = install(wheel, tmp_path)
    assert VECTOR_FP8.match(start_up_of_first_answer(llama, tmp_path))

    # With its source gone, it still lays out all that an image's build needs.
    spawn("export", "demo", "--format", "docker", "--output", "context", program=[llama], cwd=tmp_path)
    sources = tmp_path / "context" / "source"
    exported = {path.relative_to(sources).as_posix() for path in sources.rglob("*") if path.is_file()}
    packaged = ("core", "distributions", "providers", "server", "templates", "wizard", "setup.py", "pyproject.toml")
    assert exported == {*call("git", "ls-files", *packaged, cwd=ROOT).split(), "README.md", "LICENSE"}
    assert all((sources / name).read_bytes() == (ROOT / name).read_bytes() for name in exported)


def test_a_local_git_url(source, tmp_path, smol_folder):
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), ("commit", "-m", "Copy")):
        call("git", *author, *command, cwd=source)
    assert VECTOR_FP8.match(start_up_of_first_answer(install(f"git+{source.as_uri()}", tmp_path), tmp_path))


def test_without_a_compiler_it_works_and_says_how_to_mend_it(source, tmp_path, smol_folder):
    start_up = start_up_of_first_answer(install(source, tmp_path, CC="/nonexistent"), tmp_path)
    assert "weights are held in 16 bits" in start_up and "Install a C compiler" in start_up
    assert "Running in bf16 on" in start_up


def test_the_editable_install_also_succeeds_without_a_compiler(source, tmp_path, tiny_llama):
    prefix, *_ = pip_install(tmp_path, "-e", source, "--config-settings", "editable_mode=strict", CC="/nonexistent")
    answer = spawn("run", tiny_llama, "Hi", "--max-tokens", 2, program=[prefix / "bin" / "llama"], cwd=tmp_path)
    assert "Install a C compiler" in answer.err
