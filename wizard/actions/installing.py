"""The steps after the answers, shared by the wizard and by `llama install`. None depends on where the provider runs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from llama_wizard import hub
from llama_wizard.distributions import proofs, store
from llama_wizard.distributions.build import environments, own_package
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file import model_files
from llama_wizard.distributions.run import servers
from llama_wizard.errors import UserError
from llama_wizard.providers.engines import task_of
from llama_wizard.providers.protocol import Provider
from llama_wizard.wizard import output
from llama_wizard.wizard.actions import building, states
from llama_wizard.wizard.actions.running import running
from llama_wizard.wizard.plan.fit import require_fit


def repair(distribution: Distribution) -> None:
    """Downloads damaged files again. It comes before `check`, which a damaged config would fail."""
    with output.TerminalReporter() as reporter:
        model_files.repair(distribution, reporter)


def check(distribution: Distribution) -> None:
    """Refuses what is known not to work. A model that can't be reached yet passes."""
    if distribution.environment.type == "current":
        distribution.provider.check_installed()
    elif not environments.is_up_to_date(distribution):
        environments.builder_for(distribution).check()
    with suppress(hub.ModelUnreachableError):
        distribution.provider.check()


def save(distribution: Distribution) -> None:
    name = distribution.name
    with building.locked(name):
        if store.holds(distribution):
            output.say(f"Kept {store.path_of(name)}")
            return
        verb = "Updated" if store.exists(name) else "Saved"
        output.say(f"{verb} {store.save(distribution)}")
    states.warn_if_port_is_shared(distribution)
    if servers.find(name):
        output.warn(f"{name} goes on with its earlier settings until `llama stop {name}` and `llama start {name}`.")


@contextmanager
def keeping_what_worked(distribution: Distribution) -> Iterator[None]:
    """Wraps an install. If it fails or is killed, the saved file comes back, provided that it had worked."""
    name = distribution.name
    with building.locked(name):
        saved = None
        with suppress(UserError):
            saved = store.load(name)
        if saved and saved != distribution and proofs.has_worked(saved):
            store.prepare_rollback(distribution)
        try:
            yield
        except BaseException:
            if store.end_rollback(name, restore=True):
                output.say(f"{name} keeps its previous settings.")
            raise
        store.end_rollback(name, restore=False)


def build(distribution: Distribution) -> bool:
    """Makes its environment ready to run. True if that took a build, which has then generated a token."""
    return building.build(distribution) is not None


def announce(name: str, task: str | None = None) -> None:
    if task:
        output.say(f"The model can {task}. Serve it with `llama serve {name}`.", "green")
        return
    output.say(f"The model generates. Chat with `llama run {name}`, or serve it with `llama serve {name}`.", "green")


def prove(provider: Provider, name: str) -> str | None:
    """Returns the model's task, if that is to embed or rerank."""
    task = building.try_model(provider)
    announce(name, task)
    return task


def record_proof(distribution: Distribution) -> None:
    proofs.record(distribution, own_package.digest())


def finish_node(distribution: Distribution) -> None:
    """Installs one node of several, without generating a token: it can't do that until the others run."""
    if not build(distribution):
        building.download(distribution)
    output.say(f"Installed. Run `llama serve {distribution.name} --node-rank N` on every node.", "green")


def finish(distribution: Distribution, force: bool) -> None:
    """Plans, builds and tries a saved distribution, unless this release has already installed the same settings."""
    if not distribution.provider.starts_alone:
        finish_node(distribution)
        return
    name = distribution.name
    if proofs.has_worked(distribution, own_package.digest()) and environments.is_up_to_date(distribution):
        building.download(distribution)
        output.say(f"{name} is installed already. Nothing to do.", "green")
        return
    require_fit(distribution, force)
    if build(distribution):
        announce(name, task_of(distribution.provider))
    else:
        with running(distribution) as provider:
            prove(provider, name)
    record_proof(distribution)
