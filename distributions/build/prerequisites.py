"""Whether this machine has the tool for an environment. Quick enough to ask before the first question."""

from llama_wizard.distributions import tools
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environment_config import (
    CondaEnvironment,
    DockerEnvironment,
    Environment,
    VenvEnvironment,
)


def unavailable_reason(environment: str) -> str | None:
    names = {"conda": tools.CONDA_TOOLS, "docker": tools.ENGINES}.get(environment)
    return f"needs {tools.either(names)}" if names and not any(map(tools.locate, names)) else None


def require_environment(distribution: Distribution) -> None:
    match distribution.environment:
        case Environment():
            distribution.provider.check_installed()
        case CondaEnvironment(tool=tool):
            tools.require("conda", tools.CONDA_TOOLS if tool == "auto" else [tool])
        case DockerEnvironment(engine=engine):
            tools.require("container", tools.ENGINES if engine == "auto" else [engine])
        case VenvEnvironment(installer="uv"):
            tools.require("uv", ["uv"])
