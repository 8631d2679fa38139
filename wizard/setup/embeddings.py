"""The embeddings model that a search needs. It is saved as a distribution of its own, beside the one that answers."""

from contextlib import suppress

from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import from_answers, to_answers
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.providers.coercion import coerce
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.machine import Machine
from llama_wizard.wizard.plan.encoders import EncoderPlan, plan_encoder
from llama_wizard.wizard.prompting.options import Option
from llama_wizard.wizard.setup.ports import unclaimed_port

NONE = "none"
HELP = "The model that turns passages and questions into vectors. Any Hub id or folder can be typed."
OPTIONS = (
    Option("sentence-transformers/all-MiniLM-L6-v2", "English; small and quick", label="all-MiniLM-L6-v2"),
    Option("sentence-transformers/all-mpnet-base-v2", "English; larger and slower", label="all-mpnet-base-v2"),
    Option(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "many languages",
        label="multilingual-MiniLM-L12-v2",
    ),
    Option(NONE, "my search tool has its own"),
)
DEFAULT = OPTIONS[0].value
_LONGEST_STEM = 54  # leaves room in a name for the ending and a number


def resolve(name: str) -> str:
    return coerce(ReferenceConfig, {"model": name}).model


def plan(model: str, machine: Machine) -> EncoderPlan:
    config = coerce(ReferenceConfig, {"model": model})
    description = config.encoder()
    if not description or description.task != "embed":
        raise BadInputError(f"{model} is not an embeddings model.", f"Choose one such as {DEFAULT}.")
    return plan_encoder(config, description, machine)


def beside(distribution: Distribution, model: str) -> Distribution:
    """In the same kind of environment. One that an earlier run made is used again, and no other is replaced."""
    name = f"{distribution.name[:_LONGEST_STEM]}-embed"
    with suppress(UserError):
        if (saved := store.load(name)).provider.model == model:
            return saved
    environment = to_answers(distribution)["environment"]
    port = unclaimed_port(distribution.server.port)
    return from_answers({"name": store.unused_name(name), "model": model, "environment": environment, "port": port})
