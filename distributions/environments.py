"""Which environments this version can run a distribution in."""

from llama_wizard.distributions.config import Distribution
from llama_wizard.errors import MachineError


def unavailable_reason(environment: str) -> str | None:
    return None if environment == "current" else f"this version can't build {environment} environments"


def require_environment(distribution: Distribution) -> None:
    if reason := unavailable_reason(distribution.environment.type):
        raise MachineError(
            f"The environment is {distribution.environment.type}, but {reason}.",
            "Use `--environment current`.",
        )
