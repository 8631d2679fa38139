"""The steps after the answers, shared by the wizard and by `llama install`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from llama_wizard import hub
from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environments import require_environment
from llama_wizard.generation import Request, Sampling
from llama_wizard.providers.protocol import Provider, generate
from llama_wizard.providers.registry import start_provider
from llama_wizard.wizard import output


def check(distribution: Distribution) -> None:
    """Refuses what is known not to work. A model that can't be reached yet passes."""
    require_environment(distribution)
    with suppress(hub.ModelUnreachableError):
        distribution.provider.check()


def save(distribution: Distribution) -> None:
    verb = "Updated" if store.exists(distribution.name) else "Saved"
    output.say(f"{verb} {store.save(distribution)}")


def build(distribution: Distribution) -> None:
    """Makes its environment ready to run."""
    require_environment(distribution)


@contextmanager
def running(distribution: Distribution) -> Iterator[Provider]:
    require_environment(distribution)
    with output.TerminalReporter() as reporter:
        provider = start_provider(distribution.provider, reporter)
    with closing(provider):
        output.say(provider.info.summary, "dim")
        yield provider


def prove(provider: Provider, name: str) -> None:
    """Generates a few tokens, which fails on logits that are not finite."""
    sampling = Sampling(temperature=0, max_tokens=min(4, provider.info.max_seq_len - 1), ignore_eos=True)
    for _ in generate(provider, Request([0], sampling)):
        pass
    output.say(f"The model generates. Chat with `llama run {name}`, or serve it with `llama serve {name}`.", "green")
