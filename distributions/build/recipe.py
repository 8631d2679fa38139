"""What goes into an environment: only what its provider needs, at the versions that are running now."""

import hashlib
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from llama_wizard.distributions.build import own_package, torch_builds
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environment_config import RUNNING_PYTHON, Buildable
from llama_wizard.errors import BadInputError
from llama_wizard.providers.plugins import package_of
from llama_wizard.providers.registry import DEFAULT_PROVIDER, PROVIDERS

Pins = dict[str, str]

# Installed sizes, rounded up, with room for the downloads.
_BYTES_WITHOUT_TORCH, _BYTES_FOR_CPU, _BYTES_FOR_GPU = 2**29, 2 * 2**30, 10 * 2**30


def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def _requires(name: str, extras: Iterable[str] = ()) -> list[Requirement]:
    requirements = map(Requirement, metadata.requires(name) or ())
    return [r for r in requirements if not r.marker or any(r.marker.evaluate({"extra": e}) for e in ("", *extras))]


def _running_versions(requirements: Iterable[str]) -> Pins:
    """Of these packages and all that they need."""
    pins, waiting = {}, [Requirement(line) for line in requirements]
    while waiting:
        requirement = waiting.pop()
        if (name := str(canonicalize_name(requirement.name))) not in pins:
            try:
                pins[name] = metadata.version(name)
            except metadata.PackageNotFoundError:
                continue
            waiting += _requires(name, requirement.extras)
    return pins


def format_pins(pins: Pins) -> str:
    return "".join(f"{name}=={version}\n" for name, version in sorted(pins.items()))


def parse_pins(text: str) -> Pins:
    pairs = (line.partition("==") for line in text.splitlines() if "==" in line and not line.startswith("#"))
    return {str(canonicalize_name(name)): version.strip() for name, _, version in pairs}


@dataclass(frozen=True)
class Recipe:
    environment: Buildable
    provider: str
    device: str = "auto"
    locked: Pins | None = None  # versions to take in place of the running ones

    @classmethod
    def of(cls, distribution: Distribution, environment: Buildable | None = None) -> "Recipe":
        environment = environment or (None if distribution.environment.type == "current" else distribution.environment)
        assert environment
        return cls(environment, distribution.provider.type, getattr(distribution.provider, "device", "auto"))

    @property
    def python(self) -> str:
        return self.environment.python or RUNNING_PYTHON

    @cached_property
    def requirements(self) -> list[str]:
        ours, package = PROVIDERS[self.provider].requirements, package_of(self.provider)
        # A name that we guessed could fetch a stranger's package.
        if package not in (own_package.NAME, *map(name_of, (*ours, *self.environment.packages))):
            problem = f"The {self.provider} provider comes from {package}, which a built environment would lack."
            raise BadInputError(problem, "Add it to environment.packages, or use `--environment current`.")
        others = {*PROVIDERS[DEFAULT_PROVIDER].requirements} - {*map(name_of, ours)}
        declared = [line for line in metadata.requires(own_package.NAME) or () if "extra ==" not in line]
        kept = [line for line in declared if name_of(line) not in others]
        return [*kept, *(line for line in ours if line not in map(name_of, kept)), *self.environment.packages]

    @cached_property
    def torch_build(self) -> str | None:
        if PROVIDERS[self.provider].brings_cuda:
            return torch_builds.DEFAULT
        if "torch" not in map(name_of, self.requirements):
            return None
        platform = "linux" if self.environment.type == "docker" else sys.platform
        return torch_builds.choose(self.environment.torch, self.device, platform)

    @cached_property
    def pins(self) -> Pins:
        """Constraints: the platform decides which of them are installed."""
        running = {} if PROVIDERS[self.provider].brings_cuda else _running_versions(self.requirements)
        pins = dict(self.locked or running)
        for requirement in map(Requirement, self.environment.packages):
            name = canonicalize_name(requirement.name)
            if exact := [
                part.version for part in requirement.specifier if part.operator == "==" and "*" not in part.version
            ]:
                pins[name] = exact[0]
            elif name in pins and pins[name] not in requirement.specifier:
                del pins[name]
        # Each build of torch names its own CUDA libraries and Triton.
        by_torch = [
            name
            for name in pins
            if name.startswith(("nvidia-", "cuda-", "triton", "pytorch-triton")) and name != "nvidia-ml-py"
        ]
        return {name: pins[name].partition("+")[0] for name in pins if name not in (*by_torch, own_package.NAME)}

    @property
    def torch(self) -> str | None:
        """The requirement for a build that PyPI may lack."""
        if self.torch_build in (None, torch_builds.DEFAULT) or "torch" not in self.pins:
            return None
        return f"torch=={self.pins['torch']}+{self.torch_build}"

    @property
    def torch_index(self) -> str:
        return f"{torch_builds.INDEX}/{self.torch_build}"

    @property
    def is_for_gpu(self) -> bool:
        is_linux = sys.platform == "linux" or self.environment.type == "docker"
        return is_linux if self.torch_build == torch_builds.DEFAULT else self.torch_build not in (None, "cpu")

    @property
    def disk_bytes(self) -> int:
        return _BYTES_FOR_GPU if self.is_for_gpu else _BYTES_FOR_CPU if self.torch_build else _BYTES_WITHOUT_TORCH

    @property
    def fingerprint(self) -> str:
        """Of all that calls for another build, apart from a new llama-wizard."""
        settings = self.environment.model_dump(mode="json", exclude_defaults=True, exclude={"run_args"})
        parts = (self.environment.type, settings, self.provider, self.torch_build)
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def files(self) -> dict[str, str]:
        return {"requirements.txt": "\n".join([*self.requirements, ""]), "constraints.txt": format_pins(self.pins)}
