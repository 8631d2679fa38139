"""Makes the checkout's .venv, and brings it up to date when the project changes.

It uses only the standard library, and only syntax that Python 3.6 can parse: an old system's `python3` must get as far
as the message that asks for a newer one.
"""

import hashlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("llama-wizard needs Python 3.11 or newer, and this is {}.{}.".format(*sys.version_info))

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = VENV / "bin"
STAMP = VENV / "llama-wizard.stamp"
SOURCE_FOLDERS = ("core", "distributions", "providers", "server", "templates", "wizard")
_PACKAGES_OWN_TESTS = r"site-packages.*/tests/"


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
    has_kernels = any(ROOT.glob("providers/**/_native.*"))  # without them we try again: there may be a compiler now
    is_whole = has_links and has_kernels and (BIN / "python").exists()
    return is_whole and _fingerprint() in stamp and ("dev" in stamp or not development)


def _import_core() -> None:
    """Makes core/ importable as llama_wizard before it is installed, so that torch is chosen as builds choose it."""
    if "llama_wizard" not in sys.modules:
        spec = importlib.util.spec_from_file_location("llama_wizard", ROOT / "core" / "__init__.py")
        sys.modules["llama_wizard"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["llama_wizard"])


def _say(text: str) -> None:
    """Standard output stays free for the program that runs afterwards."""
    print(text, file=sys.stderr, flush=True)


def _run(command: list[str], fix: str = "") -> None:
    from llama_wizard.installation import failures

    lines = []
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, text=True, errors="replace", **options) as process:
        for line in process.stdout:
            _say(line.rstrip())
            lines.append(line)
    if process.returncode:
        sys.exit(f"Set-up failed. {failures.explain(''.join(lines)) or fix or 'The reason is above.'}")


def _pip_install(*arguments: str) -> None:
    _run([str(BIN / "python"), "-m", "pip", "install", "--no-compile", "-c", "constraints.txt", *arguments])


def _site_packages() -> Path:
    return next(VENV.glob("lib/*/site-packages"))


def _installed_torch_version() -> str | None:
    found = next(_site_packages().glob("torch-*.dist-info"), None)
    return found and found.stem.removeprefix("torch-")


def _choose_torch():
    """A TorchChoice, or None where the installed torch is the pinned release and can use the cards."""
    from llama_wizard import hardware
    from llama_wizard.errors import MachineError
    from llama_wizard.installation import torch_choice
    from llama_wizard.installed_torch import InstalledTorch

    if hardware.may_have_nvidia_driver():
        _pip_install("nvidia-ml-py", "psutil")  # what it takes to ask the driver
        sys.path.append(str(_site_packages()))
    # macOS has only one build, and asking about its GPU would need psutil.
    cards = [] if sys.platform == "darwin" else torch_choice.cards_to_serve("auto")
    release = re.search(r"(?m)^torch==(\S+)", (ROOT / "constraints.txt").read_text())[1]
    installed = InstalledTorch.read(_site_packages() / "torch")
    if installed and installed.release == release and not any(map(installed.why_not, cards)):
        return None
    # The venv may have been made by another Python than the one that runs this.
    target = torch_choice.Target(python=_site_packages().parent.name.removeprefix("python"))
    try:
        return torch_choice.choose(release, torch_choice.AUTO, cards, target)
    except MachineError as error:
        if not cards:
            raise
        _say(f"Warning: {error.problem} The CPU build is taken instead. `llama doctor` will say how to use the card.")
        return torch_choice.choose(release, torch_choice.AUTO, [], target)


def _install(development: bool) -> None:
    from llama_wizard.installation.systems import System, require_disk

    if not (BIN / "python").exists() or not any(BIN.glob("pip*")):
        System.running().check()
        # What a failed attempt or a removed Python left would stay tied to that Python.
        holds_packages = (BIN / "python").exists() and any(VENV.glob("lib/*/site-packages/*"))
        make_venv = [sys.executable, "-m", "venv", *([] if holds_packages else ["--clear"]), str(VENV)]
        _run(make_venv, "On Debian and Ubuntu, run `apt install python3-venv`.")
    _say(f"Installing llama-wizard into {VENV}. The first time takes a few minutes.")
    # Only the strict editable mode shows the mapped folders to mypy and import-linter.
    arguments = ["-e", ".[dev]" if development else ".", "--config-settings", "editable_mode=strict"]
    torch = _choose_torch()
    if torch:
        if torch.note:
            _say(f"Warning: {torch.note}")
        if torch.version != _installed_torch_version():
            _say(torch.announcement())
            require_disk(VENV, torch.disk_bytes, "Free some space, or move the clone to a larger disk.")
            torch.require_room_to_download()
        arguments += [torch.requirement, *torch.index_options]
    for stale in ROOT.glob("providers/**/_native.*"):  # it would pass for the new one if compiling fails
        stale.unlink()
    _pip_install(*arguments)
    if torch:
        torch.verify(_installed_torch_version())


def _compile_bytecode() -> None:
    """Pip would do this on one core, and for the packages' tests too. Files that fail are never imported."""
    folders = [_site_packages(), *ROOT.glob("build/__editable__*")]
    command = [BIN / "python", "-W", "ignore", "-m", "compileall", "-qq", "-j0", "-x", _PACKAGES_OWN_TESTS, *folders]
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)


def ensure_installed(development: bool) -> None:
    if _is_current(development):
        return
    _import_core()
    from llama_wizard.errors import UserError

    try:
        _install(development)
    except UserError as error:
        _say(f"Error: {error}")
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    # Otherwise Python keeps the bytecode of what it imports, which is a small part of all that is installed.
    if sys.flags.dont_write_bytecode:
        _compile_bytecode()
    STAMP.write_text(f"{_fingerprint()} {'dev' if development else ''}")


if __name__ == "__main__":
    ensure_installed(development=True)
