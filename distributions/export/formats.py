"""A distribution for use without this machine: an image's context, a conda file, or a bundle's wheels."""

import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import yaml
from packaging.utils import parse_wheel_filename

from llama_wizard.distributions.build import containers, environments, own_package
from llama_wizard.distributions.build.builder import LOCK_FILE, lock_text, write_files
from llama_wizard.distributions.build.image import write_context
from llama_wizard.distributions.build.pip_settings import PipSettings
from llama_wizard.distributions.build.prefix import pip_in, python_in, torch_step, venv_command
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
from llama_wizard.providers.registry import PROVIDERS

CONDA_SOURCE = "llama-wizard-source"


def recipe_as(kind: type[VenvEnvironment | CondaEnvironment | DockerEnvironment], distribution: Distribution) -> Recipe:
    """With the settings that the two environments share, and the versions of its build if it has one."""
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


def _dump(data: object) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=1000)


def _compose(distribution: Distribution, recipe: Recipe) -> str:
    inner = containers.as_exported(distribution)
    variables = {"HF_TOKEN": "${HF_TOKEN:-}"}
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


def export_docker(distribution: Distribution, output: Path) -> None:
    fix = "Give an address that a container can reach, with `--base-url`."
    containers.check(distribution.model_copy(update={"environment": DockerEnvironment()}), fix)
    recipe = recipe_as(DockerEnvironment, distribution)
    with whole_folder(output) as folder:
        write_context(folder, distribution, recipe, PipSettings.read())
        write_files(folder, {"compose.yaml": _compose(distribution, recipe)})


def export_conda(distribution: Distribution, output: Path) -> Path:
    """`output` is a folder, or the YAML file itself, which then gets the sources beside it. Returns that file."""
    # A file like this can't ask for --no-deps, so it pins all that llama-wizard declares.
    recipe = recipe_as(CondaEnvironment, distribution)
    whole = recipe if recipe.torch_build else replace(recipe, provider="reference", locked=None)
    named = [line for line in PROVIDERS[recipe.provider].requirements if name_of(line) not in recipe.pins]
    index = [f"--extra-index-url {whole.torch_index}"] if whole.torch else []
    pins = format_pins(whole.pins | recipe.pins).splitlines()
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


def for_bundle(distribution: Distribution) -> tuple[Distribution, Recipe]:
    """Without a network there is no conda-forge and no base image, so a bundle always installs as a venv."""
    recipe = recipe_as(VenvEnvironment, distribution)
    environment = VenvEnvironment(torch=recipe.torch_build or "auto", packages=recipe.environment.packages)
    locked = recipe.locked if recipe.python == RUNNING_PYTHON else None
    return distribution.model_copy(update={"environment": environment}), replace(
        recipe, environment=environment, locked=locked
    )


def wheel_steps(recipe: Recipe, folder: Path) -> list[Step]:
    """They fill `folder/wheels`, and write the lock there."""
    wheels = folder / "wheels"
    collect: Command = [*pip_in(python_in(folder)), "wheel", "--wheel-dir", wheels]
    lists: Command = [
        "-r",
        folder / "requirements.txt",
        "-c",
        folder / "constraints.txt",
        *filter(None, [recipe.torch]),
    ]

    def finish() -> None:
        pins = {
            str(name): str(version)
            for name, version, *_ in map(parse_wheel_filename, (p.name for p in wheels.iterdir()))
        }
        write_files(wheels, {LOCK_FILE: lock_text(RUNNING_PYTHON, sys.platform, pins)})
        own_package.write_wheel(wheels)

    return [
        Step(
            "Making a venv for pip", [venv_command(sys.executable, folder)], lambda: write_files(folder, recipe.files())
        ),
        *torch_step(recipe, "Fetching", collect),
        Step("Fetching the wheels", [[*collect, "--find-links", wheels, *lists]], finish),
    ]
