"""Makes the checkout's .venv, and brings it up to date when the project changes. Standard library only."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
STAMP = VENV / "llama-wizard.stamp"
SOURCE_FOLDERS = ("core", "distributions", "providers", "server", "templates", "wizard")
_OTHERS_TESTS = r"site-packages.*[/\\]tests[/\\]"


def _fingerprint() -> str:
    """Edits to Python files need no new install, but new files and changed C do."""
    files = (path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.*"))
    sources = sorted(path for path in files if path.suffix != ".pyc")
    digest = hashlib.sha256(repr(sources).encode())
    recipes = [ROOT / name for name in ("pyproject.toml", "setup.py", "constraints.txt")]
    for path in recipes + [path for path in sources if path.suffix in (".c", ".h")]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _is_current(development: bool) -> bool:
    stamp = STAMP.read_text().split() if STAMP.exists() else []
    has_links = any(ROOT.glob("build/__editable__*"))
    has_kernels = any(ROOT.glob("providers/**/_native.*"))  # if not, a compiler may have arrived since
    return (
        _fingerprint() in stamp
        and has_links
        and (has_kernels or os.name == "nt")
        and ("dev" in stamp or not development)
    )


def _run(command: list[str], fix: str) -> None:
    # Standard input and output stay free for the program that runs afterwards.
    if subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        sys.exit(f"Set-up failed, for the reason above. {fix}")


def ensure_installed(development: bool) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("llama-wizard needs Python 3.11 or newer.")
    if _is_current(development):
        return
    print(f"Installing llama-wizard into {VENV}. The first time takes a few minutes.", file=sys.stderr)
    if not any(BIN.glob("pip*")):
        _run([sys.executable, "-m", "venv", str(VENV)], "On Debian and Ubuntu, run `apt install python3-venv`.")
    for stale in ROOT.glob("providers/**/_native.*"):  # would pass for the new one if compiling fails
        stale.unlink()
    # Only the strict editable mode shows the mapped folders to mypy and import-linter.
    project = ["-e", ".[dev]" if development else ".", "--config-settings", "editable_mode=strict"]
    _run(
        [str(BIN / "python"), "-m", "pip", "install", "--no-compile", "-c", "constraints.txt", *project],
        "Check the network and the free disk space, then run this again.",
    )
    # pip would compile on one core, and include the packages' own tests. A file that fails is one that nothing imports.
    packages = [*VENV.glob("Lib/site-packages"), *VENV.glob("lib/*/site-packages"), *ROOT.glob("build/__editable__*")]
    compile_all = [str(BIN / "python"), "-W", "ignore", "-m", "compileall", "-qq", "-j0", "-x", _OTHERS_TESTS]
    subprocess.run([*compile_all, *map(str, packages)], stdin=subprocess.DEVNULL, stdout=sys.stderr)
    STAMP.write_text(f"{_fingerprint()} {'dev' if development else ''}")
