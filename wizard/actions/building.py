"""Builds as the user sees them: their progress, their dry run, and the offer to build again."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path

from llama_wizard import hardware
from llama_wizard.distributions import store
from llama_wizard.distributions.build import environments
from llama_wizard.distributions.build.environments import Build
from llama_wizard.distributions.build.image import ImageBuilder
from llama_wizard.distributions.build.recipe import Recipe, name_of
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.run import launching
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.files import scratch_folder
from llama_wizard.generation import Message, Request, Sampling
from llama_wizard.installation.torch_choice import TorchChoice
from llama_wizard.providers.embeddings import try_encoder
from llama_wizard.providers.protocol import Provider, generate
from llama_wizard.providers.registry import PROVIDERS
from llama_wizard.providers.remote.provider import Client, RemoteProvider
from llama_wizard.wizard import output


class TerminalWatcher(ExitStack):
    """A line for each step. On a terminal, the tool's latest output shows beneath it."""

    def __init__(self) -> None:
        super().__init__()
        self._status = output.messages.status("") if output.messages.is_interactive else None
        if self._status:
            self.callback(self._status.stop)

    def step(self, title: str) -> None:
        output.say(title)
        self.line("")

    def line(self, text: str) -> None:
        if self._status:
            from rich.text import Text

            self._status.update(Text(output.printable(text.strip())[: output.messages.width - 3], "dim"))
            self._status.start()


def locked(name: str) -> AbstractContextManager[None]:
    return store.locked(name, lambda: output.say(f"Waiting for another install of {name} to end..."))


def echo(line: str) -> None:
    """Shows a line from inside an environment as it would look here."""
    if line.startswith("Warning: "):
        output.warn(line.removeprefix("Warning: "))
    else:
        output.say(line, "dim")


def download(distribution: Distribution) -> None:
    """Never inside an environment: this process has the progress bars, the Hub's token and the cache."""
    with output.TerminalReporter() as reporter:
        distribution.provider.download(reporter)


@contextmanager
def tied_server(
    distribution: Distribution, build: Build, is_private: bool = True
) -> Iterator[tuple[launching.Launch, Client]]:
    """A public one may run for months, so it gets no log file: the caller must go on reading its `lines`."""
    with scratch_folder(Path(tempfile.gettempdir()), "llama-wizard") as folder:
        log = folder / "log" if is_private else None
        launch = launching.Launch(distribution, build, log, is_tied=True, is_private=is_private)
        with closing(launch), closing(launch.wait_until_ready(echo)) as client:
            yield launch, client


def generate_tokens(provider: Provider) -> None:
    """Proves that the model runs. The engine raises if its logits are not finite."""
    if task := provider.info.task:
        try_encoder(provider, task)
        return
    length = min(4, provider.info.max_seq_len - 1)
    try:
        list(generate(provider, Request([0], Sampling(temperature=0, max_tokens=length, ignore_eos=True))))
    except BadInputError:  # a remote server may take only chats
        list(generate(provider, Request([Message("user", "Hi")], Sampling(max_tokens=length))))


def try_model(provider: Provider) -> str | None:
    """Proves that the model runs, and returns its task if that is to embed or rerank."""
    try:
        generate_tokens(provider)
    except UserError:
        if isinstance(provider, RemoteProvider):  # other servers don't list what their models are for
            for task in ("embed", "rerank"):
                with suppress(UserError):
                    try_encoder(provider, task)
                    return task
        raise
    return provider.info.task


def _require_cuda(provider: str) -> None:
    if PROVIDERS[provider].brings_cuda and not hardware.nvidia_gpus():
        raise MachineError(
            f"A built environment for {provider} needs an NVIDIA GPU, and none was found.",
            "Use `--provider reference`, or `llama export --format docker` to build it for another machine.",
        )


def announce_torch(torch: TorchChoice) -> None:
    if torch.note:
        output.warn(torch.note)
    output.say(torch.announcement())


def build(distribution: Distribution) -> Build | None:
    """None if there was nothing to build."""

    def prove(made: Build) -> None:
        if distribution.provider.starts_alone:
            with tied_server(distribution, made) as (_, client):
                try_model(client)

    with locked(distribution.name):
        if environments.is_up_to_date(distribution):
            environments.prune(distribution.name)  # a killed build may have left its folder
            return None
        _require_cuda(distribution.provider.type)
        builder = environments.builder_for(distribution)
        builder.check()
        if torch := builder.choose_torch():
            announce_torch(torch)
        download(distribution)
        output.say(f"Building the {distribution.environment.type} environment of {distribution.name}.", "bold")
        try:
            with TerminalWatcher() as watcher:
                made = environments.make(distribution, builder, watcher, prove)
        except (UserError, KeyboardInterrupt):
            if environments.current(distribution.name):
                output.say("The previous environment is kept.")
            raise
    output.say(f"Built {made.image.tag if made.image else made.folder}")
    return made


def _wants_rebuild(problem: str) -> bool:
    from llama_wizard.wizard.prompting.prompters import make_prompter

    return output.is_interactive() and make_prompter().confirm(f"{problem} Build it again now?", default=True)


def ready_build(distribution: Distribution) -> Build | None:
    """The environment to run it in, with its model on disk. None stands for this process's own."""
    name, kind = distribution.name, distribution.environment.type
    if kind == "current":
        return None
    saved = store.load(name) if store.exists(name) else None
    if not saved or (saved.environment, saved.provider.type) != (distribution.environment, distribution.provider.type):
        raise BadInputError(
            f"No distribution called {name} is installed with this {kind} environment.",
            f"Make it with `llama install FILE` or `llama setup --environment {kind}`, or use `--environment current`.",
        )
    found = environments.current(name)
    if not found or found.provider != distribution.provider.type:
        found = build(saved) or environments.current(name)
    elif reason := found.outdated_reason(saved):
        problem = f"The {found.type} environment of {name} {reason}."
        if _wants_rebuild(problem):
            found = build(saved) or environments.current(name)
        else:
            output.warn(f"{problem} It is used as it is; `llama install {name}` builds it again.")
    assert found
    download(distribution)
    return found


def print_plan(distribution: Distribution, wheelhouse: Path | None = None) -> None:
    """As a shell script, in which our own steps are comments."""
    print(f"# Saving {store.path_of(distribution.name)}")
    if distribution.environment.type == "current" or environments.is_up_to_date(distribution):
        print("# Nothing to build.")
        return
    builder, planned = environments.builder_for(distribution, wheelhouse), environments.planned(distribution)
    recipe = Recipe.of(distribution)
    names = sorted(set(map(name_of, recipe.requirements)))
    print("# Packages:", *(f"{name}=={recipe.pins[name]}" if name in recipe.pins else name for name in names))
    if torch := builder.choose_torch():
        print("#", *filter(None, (torch.note, torch.announcement())))
    for step in builder.steps(planned.folder):
        print("\n".join(filter(None, (f"# {step.title}", step.shown()))))
    print("# Trying the model in the new environment. Later, `llama start` runs:")
    job = {"serve": True, "tied": False}
    if isinstance(builder, ImageBuilder):
        keyed = distribution if distribution.server.api_key else launching.with_made_key(distribution)
        print(shlex.join(launching.in_container(keyed, planned, job, builder.image_for(planned.folder)).command))
    else:
        print(shlex.join(launching.invocation(distribution, planned, job).command))
