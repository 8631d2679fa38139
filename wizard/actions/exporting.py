"""`llama export`: each format, and how to use what it wrote."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from llama_wizard import hub
from llama_wizard.distributions.build import containers
from llama_wizard.distributions.build.steps import run_steps
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.export import bundles, formats
from llama_wizard.distributions.file import model_files
from llama_wizard.errors import BadInputError
from llama_wizard.files import home, scratch_folder
from llama_wizard.installation.systems import require_disk
from llama_wizard.units import format_bytes
from llama_wizard.wizard import output
from llama_wizard.wizard.actions import building


def _docker(distribution: Distribution, path: Path) -> None:
    formats.export_docker(distribution, path, output.warn)
    if any(getattr(distribution.environment, name, ()) for name in ("engine_args", "build_args", "run_args")):
        output.warn("The engine's arguments are not exported. Add what you need of them to compose.yaml.")
    key = "" if distribution.server.api_key else f"export a key as {containers.KEY_VARIABLE}, then "
    output.say(f"Wrote {path}. To serve it, {key}run `docker compose up --build` there.")


def _conda(distribution: Distribution, path: Path) -> None:
    file = formats.export_conda(distribution, path, output.warn)
    output.say(
        f"Wrote {file}. Keep {formats.CONDA_SOURCE} beside it, and run `conda env create -f {shlex.quote(str(file))}`."
    )


def _bundle(distribution: Distribution, path: Path) -> None:
    if path.exists():
        raise BadInputError(f"{path} exists already.", "Name a new file in `--output`, such as model.tar.")
    bundled, recipe, torch = formats.for_bundle(distribution)
    if distribution.environment.type not in ("venv", "current"):
        output.say(f"A bundle installs as a venv: {distribution.environment.type} would need a network.")
    require_disk(home(), recipe.disk_bytes(torch))
    if torch:
        torch.require_room_to_download()
        building.announce_torch(torch)
    building.download(distribution)
    home().mkdir(parents=True, exist_ok=True)
    with scratch_folder(home(), "export") as folder:  # /tmp may be too small for CUDA
        with building.TerminalWatcher() as watcher:
            run_steps(formats.wheel_steps(recipe, torch, folder), home() / "export.log", watcher)
        with output.TerminalReporter() as reporter:
            bundles.write_bundle(path, bundled, folder / "wheels", reporter.progress)
    size = format_bytes(path.stat().st_size)
    output.say(f"Wrote {path} ({size}). `llama install {shlex.quote(path.name)}` installs it with no network.")


def _triton(distribution: Distribution, path: Path) -> None:
    from llama_wizard.distributions.triton.repository import export_triton

    with suppress(hub.ModelUnreachableError):
        distribution.provider.check()
    source = export_triton(distribution, path)
    for files in model_files.named_by(distribution):
        if files.is_own:
            output.say(f"{files.name} is not copied: Triton must find it at that path.")
    output.say(f"Wrote {path}. Install llama-wizard into Triton's Python, then serve it:")
    output.say_command(["pip", "install", str(source.absolute())])
    output.say_command(["tritonserver", "--model-repository", str(path.absolute())])


FORMATS: dict[str, Callable[[Distribution, Path], None]] = {
    "docker": _docker,
    "conda": _conda,
    "bundle": _bundle,
    "triton": _triton,
}
