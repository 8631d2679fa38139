"""The running llama-wizard, as files that another environment can install. It is never fetched by name."""

import base64
import functools
import hashlib
import importlib
import re
import shutil
import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

import llama_wizard
from llama_wizard.errors import UserError

NAME = "llama-wizard"
_FOLDERS = ("distributions", "providers", "server", "templates", "wizard")  # the rest lies in core/
_PROJECT_FILES = ("pyproject.toml", "setup.py", "README.md", "LICENSE")
_PROJECT_COPY = "_project"  # where setup.py puts those in a wheel
_COMPILED = (".so", ".pyd")


def _folder_of(package: str) -> Path:
    return Path(str(importlib.import_module(package).__file__)).parent


@functools.cache
def _files() -> dict[str, Path]:
    """The installed files, by their path inside the package. An editable install keeps its folders apart."""
    files = {}
    for prefix, package in [("", "llama_wizard"), *((f"{name}/", f"llama_wizard.{name}") for name in _FOLDERS)]:
        folder = _folder_of(package)
        for path in folder.rglob("*"):
            inner = path.relative_to(folder).as_posix()
            if path.is_file() and path.suffix != ".pyc" and not path.name.startswith("."):
                files[prefix + inner] = path
    return {name: path for name, path in sorted(files.items()) if not name.startswith(_PROJECT_COPY)}


def _project_files() -> dict[str, Path]:
    checkout = Path(llama_wizard.__file__).resolve().parents[1]
    for folder in (_folder_of("llama_wizard") / _PROJECT_COPY, checkout):
        if all((folder / name).is_file() for name in _PROJECT_FILES):
            return {name: folder / name for name in _PROJECT_FILES}
    raise UserError("This install of llama-wizard lacks its build files.", "Install it again, without `--editable`.")


def has_kernels() -> bool:
    return any(name.endswith(_COMPILED) for name in _files())


@functools.cache
def digest() -> str:
    """Tells apart any two versions of the code, whatever their numbers. Compiled files are left out."""
    total = hashlib.sha256()
    for name, path in _files().items():
        if not name.endswith(_COMPILED):
            total.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()[:16]


def write_sources(folder: Path) -> None:
    """Lays the project out as in a checkout, to build for any platform."""
    sources = {
        name if name.partition("/")[0] in _FOLDERS else f"core/{name}": path
        for name, path in _files().items()
        if not name.endswith(_COMPILED)
    }
    for name, path in (sources | _project_files()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def _tag() -> str:
    # From macOS 11 on, pip takes only a major version, and a Python built on 15.3 reports just that.
    platform = re.sub(r"^(macosx-(?!10\.)\d+)(\.\d+)*", r"\1.0", sysconfig.get_platform())
    return f"cp311-abi3-{re.sub(r'[-.]', '_', platform)}"


def wheel_name() -> str:
    return f"llama_wizard-{llama_wizard.__version__}-{_tag()}.whl"


def write_wheel(folder: Path) -> None:
    """Packs the installed files again, kernels included. That needs no compiler and no network."""
    installed, info = metadata.distribution(NAME), f"llama_wizard-{llama_wizard.__version__}.dist-info"
    header = [
        "Metadata-Version: 2.1",
        f"Name: {NAME}",
        f"Version: {llama_wizard.__version__}",
        f"Requires-Python: {installed.metadata['Requires-Python']}",
        *(f"Requires-Dist: {line}" for line in installed.requires or () if "extra ==" not in line),
    ]
    files = _files() | {f"{_PROJECT_COPY}/{name}": path for name, path in _project_files().items()}
    contents = {f"llama_wizard/{name}": path.read_bytes() for name, path in files.items()} | {
        f"{info}/METADATA": "\n".join([*header, ""]).encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: {NAME}\nRoot-Is-Purelib: false\nTag: {_tag()}\n".encode(),
        f"{info}/entry_points.txt": (installed.read_text("entry_points.txt") or "").encode(),
    }
    record = [
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip('=')},{len(content)}"
        for name, content in contents.items()
    ]
    contents[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,", ""]).encode()
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / wheel_name(), "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in contents.items():
            wheel.writestr(name, content)
