"""`environment` as a tagged union: where the provider runs, and how that place is built."""

import re
import shlex
import sys
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from llama_wizard.providers.coercion import OPTIONAL, Config, Text, inline_mapping, keyword, one_of, read_tagged

RUNNING_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def _python(text: str) -> str:
    match = re.fullmatch(r"3\.([0-9]{1,3})(\.[0-9]{1,3})?", text)
    if not match or int(match[1]) < 11:
        raise ValueError(f"{text!r} is not a Python that llama-wizard runs on. Give 3.11 or newer, such as 3.12.")
    return text


def _torch_build(value: object) -> str:
    if not re.fullmatch(r"auto|default|cpu|cu[0-9]{3}|rocm[0-9.]{3,7}", build := keyword(value)):
        raise ValueError(f"{value!r} is not a torch build. Give auto, cpu, a name such as cu126, or default.")
    return build


def _requirement(text: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.utils import canonicalize_name

    # No message repeats the text: an address can hold a password.
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError("This is not a requirement. Write it like numpy or numpy==2.4.6.") from None
    if requirement.url:
        raise ValueError("Give a name and a version. Where packages come from belongs in pip's own settings.")
    if canonicalize_name(requirement.name) == "llama-wizard":
        raise ValueError("The environment always gets the running llama-wizard. Remove this.")
    # The build is added to the version, which must therefore be one release.
    if canonicalize_name(requirement.name) == "torch" and not re.fullmatch(r"==[0-9.]+", str(requirement.specifier)):
        raise ValueError("Give one release, such as torch==2.12.0. The `torch` setting chooses its build.")
    return str(requirement)


def _image(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:/@-]{0,400}", text):
        raise ValueError(f"{text!r} is not an image's name. Give one such as python:{RUNNING_PYTHON}-slim.")
    return text


def _words(value: object) -> object:
    """One line is split as a shell would split it."""
    if isinstance(value, str):
        return shlex.split(value)
    if not isinstance(value, list | tuple):
        raise ValueError("Give a list.")
    return value


Arguments = Annotated[tuple[Text, ...], BeforeValidator(_words)]


class Environment(Config):
    """The Python that runs `llama`."""

    type: Literal["current"] = "current"


class BuiltEnvironment(Config):
    """The settings that every built environment has."""

    python: Annotated[Annotated[Text, AfterValidator(_python)] | None, OPTIONAL] = Field(
        None, description="A version such as 3.12, or none for the running one."
    )
    torch: Annotated[str, BeforeValidator(_torch_build)] = Field(
        "auto", description="auto follows the GPU and its driver. Or cpu, a name such as cu126, or default."
    )
    packages: Annotated[tuple[Annotated[Text, AfterValidator(_requirement)], ...], BeforeValidator(_words)] = Field(
        (), description="More packages, or other versions than the running ones."
    )


class VenvEnvironment(BuiltEnvironment):
    """A virtual environment of its own."""

    type: Literal["venv"] = "venv"
    installer: Annotated[Literal["pip", "uv"], one_of("pip", "uv")] = "pip"


class CondaEnvironment(BuiltEnvironment):
    """A conda prefix of its own, with Python from conda-forge."""

    type: Literal["conda"] = "conda"
    tool: Annotated[Literal["auto", "micromamba", "mamba", "conda"], one_of("auto", "micromamba", "mamba", "conda")] = (
        "auto"
    )


class DockerEnvironment(BuiltEnvironment):
    """A container image."""

    type: Literal["docker"] = "docker"
    engine: Annotated[Literal["auto", "docker", "podman"], one_of("auto", "docker", "podman")] = "auto"
    base_image: Annotated[Annotated[Text, AfterValidator(_image)] | None, OPTIONAL] = Field(
        None, description="An image that has python3 and its venv module, or none for the official slim one."
    )
    engine_args: Arguments = Field((), description="Arguments before each of the engine's commands.")
    build_args: Arguments = Field((), description="More arguments for its build command.")
    run_args: Arguments = Field((), description="More arguments for its run command.")

    @property
    def shares_host_network(self) -> bool:
        return re.search(r"(^| )--net(work)?[ =]host( |$)", " ".join(self.run_args)) is not None


Buildable = VenvEnvironment | CondaEnvironment | DockerEnvironment
ENVIRONMENTS: dict[str, type[Config]] = {
    "current": Environment,
    "venv": VenvEnvironment,
    "conda": CondaEnvironment,
    "docker": DockerEnvironment,
}


def read_environment(value: object) -> Config:
    return read_tagged(inline_mapping(value, "{type: venv}"), ENVIRONMENTS, "current")


AnyEnvironment = Annotated[Environment | Buildable, Field(discriminator="type"), BeforeValidator(read_environment)]
