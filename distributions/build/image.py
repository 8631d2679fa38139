"""Environments that are a container image."""

import shlex
import shutil
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from pathlib import Path

from llama_wizard import hardware
from llama_wizard.distributions import tools
from llama_wizard.distributions.build import containers, own_package
from llama_wizard.distributions.build.builder import lock_step, write_files
from llama_wizard.distributions.build.container_engines import Engine
from llama_wizard.distributions.build.pip_settings import PipSettings
from llama_wizard.distributions.build.recipe import Recipe
from llama_wizard.distributions.build.steps import Step
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environment_config import DockerEnvironment
from llama_wizard.distributions.yaml_file import to_yaml
from llama_wizard.files import link_or_copy
from llama_wizard.installation import torch_builds
from llama_wizard.installation.systems import require_disk
from llama_wizard.installation.torch_choice import TorchChoice

_PIP_VARIABLE = "LLAMA_WIZARD_PIP_SETTINGS"
_INSTALL_COMPILER = (
    "command -v cc || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev "
    "&& rm -rf /var/lib/apt/lists/*)"
)


def _torch_sources(torch: TorchChoice) -> list[str]:
    """Pip's options for each place to try. The build may not see the user's wheel, or be for another processor."""
    if torch.index or torch.build == torch_builds.DEFAULT:
        return [shlex.join(torch.index_options)]
    return ["", shlex.join(["--extra-index-url", torch_builds.index_url(torch.build)])]


def _dockerfile(recipe: Recipe, torch: TorchChoice | None, port: int) -> str:
    import jinja2

    assert isinstance(recipe.environment, DockerEnvironment)
    text = resources.files("llama_wizard.templates").joinpath("image", "Dockerfile").read_text("utf-8")
    template: jinja2.Template = jinja2.Template(
        text, trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    return template.render(
        base_image=recipe.environment.base_image or f"docker.io/library/python:{recipe.python}-slim",
        needs_compiler=recipe.torch_build is not None,
        install_compiler=_INSTALL_COMPILER,
        torch=torch and torch.requirement,
        torch_sources=_torch_sources(torch) if torch else [""],
        is_for_gpu=recipe.is_for_gpu,
        port=port,
    )


def write_context(
    folder: Path, distribution: Distribution, recipe: Recipe, torch: TorchChoice | None, pip: PipSettings
) -> None:
    """All that a build reads, with no path of this machine and no secret."""
    inner = containers.as_exported(distribution)
    files = {"Dockerfile": _dockerfile(recipe, torch, inner.server.port), "distribution.yaml": to_yaml(inner)}
    write_files(folder, recipe.files(torch) | files)
    write_files(folder / "wheels", {"README": "Wheels in this folder are offered to pip beside its index.\n"})
    for wheel in pip.local_wheels(recipe, torch):
        link_or_copy(wheel, folder / "wheels" / wheel.name)
    own_package.write_sources(folder / "source")


@dataclass(frozen=True)
class ImageBuilder:
    """Builds an image with Docker or Podman."""

    recipe: Recipe
    settings: DockerEnvironment
    root: Path
    distribution: Distribution

    @cached_property
    def _engine(self) -> Engine:
        names = tools.ENGINES if self.settings.engine == "auto" else [self.settings.engine]
        program = tools.working_engine(names, self.settings.engine_args)
        return Engine.at(program, *self.settings.engine_args)

    @cached_property
    def _torch(self) -> TorchChoice | None:
        return self.recipe.choose_torch()

    def _require_disk(self, torch: TorchChoice | None) -> None:
        if storage := self._engine.storage:
            needed = 2 * self.recipe.disk_bytes(torch)  # the packages lie in both of the image's stages
            require_disk(storage, needed, "Free some space, as with `system prune`.")

    def check(self) -> None:
        containers.check(self.distribution)
        self._engine.check_can_build()
        containers.check_weights_are_readable(self._engine, self.distribution)
        wants_gpu = self.recipe.is_for_gpu and self.recipe.device != "cpu"
        if wants_gpu and any(gpu.platform == "cuda" for gpu in hardware.gpus()):
            self._engine.check_can_use_nvidia()
        self._require_disk(None)

    def choose_torch(self) -> TorchChoice | None:
        self._require_disk(self._torch)
        return self._torch

    def image_for(self, folder: Path) -> containers.Image:
        return containers.Image.planned(self._engine, folder)

    def steps(self, folder: Path) -> list[Step]:
        image, context, pip = self.image_for(folder), folder / "context", PipSettings.read()

        def prepare() -> None:
            write_context(context, self.distribution, self.recipe, self._torch, pip)
            image.record(folder)

        build = [*self._engine.command, "build", "--tag", image.tag, "--force-rm"]
        # Podman's own format has no health check, and its cached layers would outlive `llama rm`.
        build += ["--format", "docker", "--layers=false"] if self._engine.is_podman else ["--progress", "plain"]
        build += ["--secret", f"id=pip,env={_PIP_VARIABLE}"]
        if pip.certificates:
            build += ["--secret", f"id=certificates,src={pip.certificates}"]
        python = [*self._engine.command, "run", "--rm", *self.settings.run_args, "--entrypoint", "python", image.tag]
        return [
            Step("Writing the build context", action=prepare),
            Step(
                "Building the image",
                [[*build, *self.settings.build_args, context]],
                lambda: shutil.rmtree(context / "wheels"),
                "Check that base_image has python3 with its venv module.",
                {_PIP_VARIABLE: pip.config_text(), "DOCKER_BUILDKIT": "1"},
            ),
            lock_step(python, folder, self._torch),
        ]
