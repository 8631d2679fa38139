"""What goes into an environment: only what its provider needs, at the versions that are running now."""

import hashlib
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from llama_wizard.distributions.build import own_package
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environment_config import RUNNING_PYTHON, Buildable
from llama_wizard.errors import BadInputError
from llama_wizard.hardware import Gpu
from llama_wizard.installation import torch_builds, torch_choice
from llama_wizard.installation.torch_choice import AUTO, Target, TorchChoice
from llama_wizard.providers.plugins import package_of
from llama_wizard.providers.registry import DEFAULT_PROVIDER, PROVIDERS

Pins = dict[str, str]

_BYTES_WITHOUT_TORCH = 2**29


def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def _requires(name: str, extras: Iterable[str] = ()) -> list[Requirement]:
    requirements = map(Requirement, metadata.requires(name) or ())
    return [r for r in requirements if not r.marker or any(r.marker.evaluate({"extra": e}) for e in ("", *extras))]


def _running_versions(requirements: Iterable[str]) -> Pins:
    """The installed version of each of these packages, and of all that they need."""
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


def _running_rocm() -> tuple[str, str] | None:
    """The release and build of the running torch, if it is for ROCm."""
    with suppress(metadata.PackageNotFoundError):
        release, _, build = metadata.version("torch").partition("+")
        if re.fullmatch(r"rocm[\d.]+", build):
            return release, build
    return None


def format_pins(pins: Pins) -> str:
    return "".join(f"{name}=={version}\n" for name, version in sorted(pins.items()))


def parse_pins(text: str) -> Pins:
    pairs = (line.partition("==") for line in text.splitlines() if "==" in line and not line.startswith("#"))
    return {str(canonicalize_name(name)): version.strip() for name, _, version in pairs}


@dataclass(frozen=True)
class Recipe:
    """The Python, packages and torch build of one environment."""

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
        # A plug-in's package is never added unasked: on an index, its name could be a stranger's.
        if package not in (own_package.NAME, *map(name_of, (*ours, *self.environment.packages))):
            problem = f"The {self.provider} provider comes from {package}, which a built environment would lack."
            raise BadInputError(problem, "Add it to environment.packages, or use `--environment current`.")
        others = {*PROVIDERS[DEFAULT_PROVIDER].requirements} - {*map(name_of, ours)}
        declared = [line for line in metadata.requires(own_package.NAME) or () if "extra ==" not in line]
        kept = [line for line in declared if name_of(line) not in others]
        return [*kept, *(line for line in ours if line not in map(name_of, kept)), *self.environment.packages]

    @property
    def _target(self) -> Target:
        return Target("linux" if self.environment.type == "docker" else sys.platform, self.python)

    @cached_property
    def _cards(self) -> list[Gpu]:
        # Whoever runs ROCm's torch has chosen to use their AMD card, however small it is.
        return torch_choice.cards_to_serve(self.device, takes_display_cards=_running_rocm() is not None)

    def _running_build_for_cards(self) -> tuple[str, str] | None:
        """The running ROCm build is known to work on this machine, so an environment keeps to it."""
        is_amd = bool(self._cards) and self._cards[0].platform == "rocm"
        return _running_rocm() if is_amd else None

    @cached_property
    def torch_build(self) -> str | None:
        """The kind of build that suits, found without the network. `choose_torch` finds one that exists."""
        if PROVIDERS[self.provider].brings_cuda:
            return torch_builds.DEFAULT
        if "torch" not in map(name_of, self.requirements):
            return None
        if self._target.system == "darwin":
            return torch_builds.DEFAULT
        if self.environment.torch != AUTO:
            return self.environment.torch
        if running := self._running_build_for_cards():
            return running[1]
        if build := torch_builds.best_build((torch_builds.CPU, *torch_builds.USUAL_BUILDS), self._cards):
            return build
        raise torch_choice.no_build_error(self.pins.get("torch", ""), self._cards)

    @property
    def nominal_torch(self) -> TorchChoice | None:
        """`torch_build` with no index: for estimates, and for a bundle, whose wheels were chosen when it was made."""
        if self.torch_build and "torch" in self.pins:
            return TorchChoice(self.pins["torch"], self.torch_build, self._target.system)
        return None

    def choose_torch(self) -> TorchChoice | None:
        """Asks the indexes."""
        if not (nominal := self.nominal_torch):
            return None
        if self.environment.torch != AUTO or nominal.build == torch_builds.DEFAULT:
            return torch_choice.choose(nominal.release, nominal.build, [], self._target)
        is_running = self._running_build_for_cards() == (nominal.release, nominal.build)
        return torch_choice.choose(nominal.release, nominal.build if is_running else AUTO, self._cards, self._target)

    @cached_property
    def pins(self) -> Pins:
        """The versions to keep to. They are constraints, so a package that the platform doesn't need is left out."""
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
    def is_for_gpu(self) -> bool:
        is_linux = self._target.system == "linux"
        return is_linux if self.torch_build == torch_builds.DEFAULT else self.torch_build not in (None, "cpu")

    def disk_bytes(self, torch: TorchChoice | None = None) -> int:
        """An estimate, which is better once `torch` has been chosen."""
        if not self.torch_build:
            return _BYTES_WITHOUT_TORCH
        return (torch or TorchChoice("", self.torch_build, self._target.system)).disk_bytes

    @property
    def fingerprint(self) -> str:
        """Changes with any setting or hardware that calls for another build."""
        settings = self.environment.model_dump(mode="json", exclude_defaults=True, exclude={"run_args"})
        parts = (self.environment.type, settings, self.provider, self.torch_build)
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def files(self, torch: TorchChoice | None, is_from_bundle: bool = False) -> dict[str, str]:
        """The constraints name torch's build too, so that no later step can swap in another."""
        pins = self.pins | ({"torch": torch.version} if torch else {})
        requirements = self.requirements
        if is_from_bundle:
            # An older bundle lacks what llama-wizard has required since. Generating a token shows if it is missed.
            requirements = [line for line in requirements if name_of(line) in pins or line in self.environment.packages]
        return {"requirements.txt": "\n".join([*requirements, ""]), "constraints.txt": format_pins(pins)}
