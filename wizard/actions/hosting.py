"""This machine as a front sees it: its models on offer, and a private server for each that is loaded."""

import math
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from llama_wizard import hub
from llama_wizard.distributions import proofs
from llama_wizard.distributions.build import containers, environments
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file import model_files
from llama_wizard.distributions.run.launching import Launch
from llama_wizard.distributions.run.servers import Origin
from llama_wizard.errors import UserError
from llama_wizard.generation import Json
from llama_wizard.providers.engines import engine_of, task_of
from llama_wizard.providers.protocol import UNKNOWN_LENGTH, ProviderInfo
from llama_wizard.server.config import DEFAULT_KEEP_ALIVE, FOREVER
from llama_wizard.server.failures import ApiError
from llama_wizard.server.front.host import LoadPlan, Memory, Offer
from llama_wizard.wizard import output
from llama_wizard.wizard.actions import offers
from llama_wizard.wizard.actions.room import Room
from llama_wizard.wizard.actions.sizing import is_this_release, sized

_TIME = re.compile(r"\d{4}-\d\d-\d\dT\S+ ")  # it stays at the start of a line of the log


def missing_download(distribution: Distribution) -> str | None:
    """The first of its model, draft and adapter that is not on disk."""
    if getattr(distribution.provider, "address", None):  # a Ray cluster's nodes have the files
        return None
    for files in model_files.named_by(distribution):
        found = (
            hub.find_adapter(files.name) if files.field == "adapter" else hub.find_on_disk(files.name, files.revision)
        )
        if not found:
            return files.name
    return None


def describe(distribution: Distribution) -> ProviderInfo:
    """What its server would say of its model, as far as the files on disk tell."""
    info = _at_a_glance(distribution)
    if missing_download(distribution):  # sizing it would fetch its config
        return info
    config = engine_of(sized(distribution, is_on_disk=True).provider)
    if not config or not (folder := hub.find_on_disk(config.model, config.revision)):
        return info
    from llama_wizard.providers.reference.text.model_text import ModelText

    text = ModelText(folder, hub.find_adapter(config.adapter) if config.adapter else None)
    return replace(
        info,
        max_seq_len=config.context_length(folder),
        has_chat_template=text.has_chat_template,
        thinks=text.thinks,
        fills_middle=text.infill_marks is not None,
    )


def _at_a_glance(distribution: Distribution) -> ProviderInfo:
    length = getattr(distribution.provider, "max_seq_len", None) or UNKNOWN_LENGTH
    task = task_of(distribution.provider)
    return ProviderInfo(distribution.provider.model, "not loaded", length, has_chat_template=not task, task=task)


class _ModelServer:
    """A model's private server. Its output goes into our own, after its name."""

    def __init__(self, name: str, distribution: Distribution, launch: Launch, on_exit: Callable[[], None]) -> None:
        self._name = name
        self._launch = launch
        with closing(launch.wait_until_ready(self._echo)) as client:
            self.info = replace(client.info, model=distribution.provider.model)
        self.port = launch.server.port
        self.key = launch.key or ""
        self.is_this_release = is_this_release(distribution)
        threading.Thread(target=self._relay, args=(on_exit,), daemon=True).start()

    def _echo(self, line: str) -> None:
        time = match[0] if (match := _TIME.match(line)) else ""
        with suppress(OSError):  # a full disk must not stop the reading, or the server would block on its output
            # In one write, so that two models' lines never mix.
            sys.stderr.write(output.printable(f"{time}[{self._name}] {line.removeprefix(time)}") + "\n")

    def _relay(self, on_exit: Callable[[], None]) -> None:
        for line in self._launch.lines:
            self._echo(line)
        if self._launch.process.returncode:
            self._echo(self._launch.failure([]).problem)
        on_exit()

    def is_failing(self) -> bool:
        return self._launch.server.state() != "ready"

    def report(self) -> Json:
        return self._launch.server.report()

    def stop(self) -> None:
        self._launch.close()


class ThisHost:
    """The front's host. It reads the distributions anew each time, so one that is added or changed needs no restart."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._key_variable = offers.server_config(origin.flags).key_variable
        self._room = Room()
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._launches: list[Launch] = []
        self._is_closed = False

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            output.warn(message)

    def _distributions(self) -> dict[str, Distribution]:
        return offers.offered(self._origin.targets, self._origin.flags, self._warn_once)

    def _distribution(self, offer: Offer) -> Distribution:
        if distribution := self._distributions().get(offer.id):
            return distribution
        raise ApiError(404, f"{offer.id} is no longer on offer.", "model", "model_not_found")

    def offers(self) -> list[Offer]:
        found = []
        for name, distribution in self._distributions().items():
            given = distribution.server.keep_alive
            keep_alive = DEFAULT_KEEP_ALIVE if given is None else math.inf if given == FOREVER else given
            digest = offers.digest_of(distribution)
            found.append(Offer(name, distribution.name, _at_a_glance(distribution), keep_alive, digest))
        return found

    def describe(self, offer: Offer) -> ProviderInfo:
        return describe(self._distribution(offer))

    def _variables(self, distribution: Distribution) -> dict[str, str]:
        """It may download nothing, and gets the front's key only if its provider names the same variable."""
        variables = {"HF_HUB_OFFLINE": "1"}
        wanted = containers.key_references(distribution.model_copy(update={"server": offers.server_config({})}))
        if self._key_variable and self._key_variable not in (key["name"] for key in wanted):
            variables[self._key_variable] = ""
        return variables

    def plan(self, offer: Offer, held: Sequence[Memory]) -> LoadPlan:
        asked = self._distribution(offer)
        offers.require_one_node(asked)  # waiting for the other nodes would hold up every other load
        if missing := missing_download(asked):
            advice = f"A request never starts a download. Run `llama pull {offer.id}`."
            raise ApiError(404, f"{missing} is not on disk. {advice}", "model", "model_not_found")
        build = None
        if asked.environment.type != "current":
            build = environments.current(asked.name)
            if not build or (build.type, build.provider) != (asked.environment.type, asked.provider.type):
                raise UserError("Its environment is not built.", f"Run `llama install {asked.name}`.")
        distribution, needs, capacity = self._room.plan(asked, held)

        def start(on_exit: Callable[[], None]) -> _ModelServer:
            with self._lock:
                if self._is_closed:
                    raise UserError("The server is stopping.")
                variables = self._variables(distribution)
                launch = Launch(distribution, build, None, is_tied=True, is_private=True, variables=variables)
                self._launches = [*(each for each in self._launches if each.process.poll() is None), launch]
            try:
                server = _ModelServer(offer.id, distribution, launch, on_exit)
            except BaseException:
                launch.close()
                raise
            proofs.note_that_it_runs(asked)
            return server

        return LoadPlan(needs, capacity, start)

    def close(self) -> None:
        """Ends every model's process, including one that is still loading."""
        with self._lock:
            self._is_closed = True
        for launch in self._launches:
            if launch.process.stdin:
                launch.process.stdin.close()  # they all begin to end at once
        for launch in self._launches:
            launch.close()
