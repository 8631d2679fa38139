"""A distribution for use without this machine: an image's context, a conda file, or a bundle's wheels."""

import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import yaml
from packaging.utils import parse_wheel_filename

from llama_wizard.distributions.build import containers, environments, own_package
from llama_wizard.distributions.build.builder import LOCK_FILE, lock_text, write_files
from llama_wizard.distributions.build.image import write_context
from llama_wizard.distributions.build.pip_settings import PipSettings
from llama_wizard.distributions.build.prefix import pip_in, python_in, venv_command
from llama_wizard.distributions.build.recipe import Recipe, format_pins, name_of
from llama_wizard.distributions.build.steps import Command, Step
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environment_config import (
    RUNNING_PYTHON,
    BuiltEnvironment,
    CondaEnvironment,
    DockerEnvironment,
    Environment,
    VenvEnvironment,
)
from llama_wizard.distributions.yaml_file import to_yaml
from llama_wizard.errors import BadInputError
from llama_wizard.installation import torch_builds
from llama_wizard.installation.torch_choice import TorchChoice
from llama_wizard.providers.registry import PROVIDERS

CONDA_SOURCE = "llama-wizard-source"

_COMPOSE_SETTINGS = ("LLAMA_WIZARD_CPU_KERNEL", "LLAMA_WIZARD_GPU_KERNEL", "LLAMA_WIZARD_DEBUG")


def recipe_as(kind: type[VenvEnvironment | CondaEnvironment | DockerEnvironment], distribution: Distribution) -> Recipe:
    """The distribution's recipe for another kind of environment, at the versions of its build if it has one."""
    own = distribution.environment
    shared = own.model_dump(include=set(BuiltEnvironment.model_fields))
    recipe = Recipe.of(distribution, own if isinstance(own, kind) else kind.model_validate(shared))
    if (
        own.type != "current"
        and (build := environments.current(distribution.name))
        and not build.outdated_reason(distribution)
    ):
        return replace(recipe, locked=build.pins())
    return recipe


def require_unused(path: Path) -> None:
    if path.is_symlink() or (path.exists() and (not path.is_dir() or any(path.iterdir()))):
        raise BadInputError(f"{path} exists already.", "Remove it, or choose another `--output`.")


@contextmanager
def whole_folder(output: Path) -> Iterator[Path]:
    """Yields a folder whose contents go to `output` only once they are complete."""
    require_unused(output)
    partial = output.absolute().parent / f".llama-export-{uuid.uuid4().hex[:8]}"
    partial.mkdir(parents=True)
    try:
        yield partial
        output.mkdir(exist_ok=True)  # an empty one may be a shell's current folder, and must stay
        for path in partial.iterdir():
            shutil.move(path, output / path.name)
    finally:
        shutil.rmtree(partial)


def _choose_torch(recipe: Recipe, warn: Callable[[str], None]) -> TorchChoice | None:
    torch = recipe.choose_torch()
    if torch and torch.note:
        warn(torch.note)
    return torch


def _dump(data: object) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=1000)


def _compose(distribution: Distribution, recipe: Recipe) -> str:
    inner = containers.as_exported(distribution)
    variables: dict[str, str | None] = {"HF_TOKEN": "${HF_TOKEN:-}"}
    # Compose passes on a variable with no value only where it is set.
    variables |= dict.fromkeys((*_COMPOSE_SETTINGS, *containers.settings_to_pass()))
    for key in containers.key_references(inner):
        variables[key["name"]] = f"${{{key['name']}{':-' if key['form'] else ':?Export this key first.'}}}"
    mounts = [
        # Compose would read a single $ as a variable.
        {
            "type": "bind",
            "source": str(source).replace("$", "$$"),
            "target": place.replace("$", "$$"),
            "read_only": True,
        }
        for place, source in containers.folder_mounts(distribution).items()
    ]
    service = {
        "build": ".",
        "ports": [containers.published(distribution.server.host, inner.server.port)],
        "environment": variables,
        "volumes": ["data:/data", *mounts],
        "shm_size": containers.SHARED_MEMORY,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        "init": True,
        "stop_grace_period": "40s",
        "restart": "unless-stopped",
    }
    if str(recipe.torch_build).startswith("rocm"):
        service |= {"devices": [*containers.AMD_DEVICES], "group_add": ["video"]}
    elif recipe.is_for_gpu and recipe.device != "cpu":
        gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
    return _dump({"services": {"llama": service}, "volumes": {"data": {}}})


def export_docker(distribution: Distribution, output: Path, warn: Callable[[str], None]) -> None:
    fix = "Give an address that a container can reach, with `--base-url`."
    containers.check(distribution.model_copy(update={"environment": DockerEnvironment()}), fix)
    recipe = recipe_as(DockerEnvironment, distribution)
    with whole_folder(output) as folder:
        write_context(folder, distribution, recipe, _choose_torch(recipe, warn), PipSettings.read())
        write_files(folder, {"compose.yaml": _compose(distribution, recipe)})


def export_conda(distribution: Distribution, output: Path, warn: Callable[[str], None]) -> Path:
    """`output` is a folder, or the YAML file itself, which then gets the sources beside it. Returns that file."""
    # A conda file can't pass --no-deps, so it pins all that llama-wizard declares, whatever the provider needs.
    recipe = recipe_as(CondaEnvironment, distribution)
    whole = recipe if recipe.torch_build else replace(recipe, provider="reference", locked=None)
    named = [line for line in PROVIDERS[recipe.provider].requirements if name_of(line) not in recipe.pins]
    versions, index = whole.pins | recipe.pins, []
    if (torch := _choose_torch(whole, warn)) and torch.build != torch_builds.DEFAULT:
        index = [f"--extra-index-url {torch_builds.index_url(torch.build)}"]
        # A plain pin takes the CPU build from that index, and still works on macOS, which has no such build.
        versions["torch"] = torch.release if torch.build == torch_builds.CPU else torch.version
    pins = format_pins(versions).splitlines()
    packages = [*index, *pins, *named, *recipe.environment.packages, f"./{CONDA_SOURCE}"]
    dependencies = [f"python={recipe.python}", "pip", {"pip": packages}]
    text = _dump({"name": distribution.name, "channels": ["conda-forge", "nodefaults"], "dependencies": dependencies})
    inner = to_yaml(distribution.model_copy(update={"environment": Environment()}))
    is_file = output.suffix.lower() in (".yml", ".yaml")
    if is_file:
        require_unused(output)
    with whole_folder(output.with_name(CONDA_SOURCE) if is_file else output) as folder:
        own_package.write_sources(folder if is_file else folder / CONDA_SOURCE)
        write_files(folder, {"distribution.yaml": inner} | ({} if is_file else {"environment.yml": text}))
    if is_file:
        write_files(output.parent, {output.name: text})
    return output if is_file else output / "environment.yml"


def for_bundle(distribution: Distribution) -> tuple[Distribution, Recipe, TorchChoice | None]:
    """Without a network there is no conda-forge and no base image, so a bundle always installs as a venv."""
    recipe = recipe_as(VenvEnvironment, distribution)
    environment = VenvEnvironment(torch=recipe.environment.torch, packages=recipe.environment.packages)
    recipe = replace(recipe, environment=environment, locked=recipe.locked if recipe.python == RUNNING_PYTHON else None)
    torch = recipe.choose_torch()
    # The bundle names its build, so that the machine that installs it does not choose again.
    settled = environment.model_copy(update={"torch": torch.build if torch else recipe.torch_build or "auto"})
    return distribution.model_copy(update={"environment": settled}), recipe, torch


def wheel_steps(recipe: Recipe, torch: TorchChoice | None, folder: Path) -> list[Step]:
    """They fill `folder/wheels`, and write the lock there."""
    wheels = folder / "wheels"
    lists: Command = ["-r", folder / "requirements.txt", "-c", folder / "constraints.txt"]
    collect: Command = [*pip_in(python_in(folder)), "wheel", "--wheel-dir", wheels, *lists]
    if torch:
        collect = [*collect, torch.requirement, *torch.index_options]

    def write_lists() -> None:
        write_files(folder, recipe.files(torch))

    def finish() -> None:
        names = (path.name for path in wheels.iterdir())
        pins = {str(name): str(version) for name, version, *_ in map(parse_wheel_filename, names)}
        if torch:
            torch.verify(pins.get("torch"))
        write_files(wheels, {LOCK_FILE: lock_text(RUNNING_PYTHON, sys.platform, pins)})
        own_package.write_wheel(wheels)

    return [
        Step("Making a venv for pip", [venv_command(sys.executable, folder)], write_lists),
        Step("Fetching the wheels", [collect], finish),
    ]
