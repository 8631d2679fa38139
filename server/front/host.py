"""What the front needs from its machine: the models on offer, their plans, and their processes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from llama_wizard.generation import Json
from llama_wizard.providers.protocol import ProviderInfo

Memory = Mapping[str, int]  # bytes, by device


@dataclass(frozen=True)
class Offer:
    """A model that clients may ask for."""

    id: str  # what listings call it
    name: str  # its distribution's name, which its process answers to
    info: ProviderInfo  # as far as it is known without loading the model
    keep_alive: float  # seconds; infinite for a model that stays
    digest: str  # of its settings, so that `llama run` can tell whether they are the ones it wants


class ModelProcess(Protocol):
    """A loaded model's private server, on a port of loopback."""

    @property
    def port(self) -> int: ...

    @property
    def key(self) -> str: ...

    @property
    def info(self) -> ProviderInfo: ...

    @property
    def is_this_release(self) -> bool:
        """False in an environment that another release built. That may know fewer names, and log no requests."""

    def is_failing(self) -> bool:
        """Whether it can no longer generate."""

    def report(self) -> Json:
        """What `llama ps` shows of it."""

    def stop(self) -> None:
        """Returns once the process has ended."""


@dataclass(frozen=True)
class LoadPlan:
    """What loading a model will take, and the call that loads it."""

    needs: Memory
    capacity: Memory  # what all models together may take
    start: Callable[[Callable[[], None]], ModelProcess]  # its argument is called, on any thread, when the process ends


class Host(Protocol):
    """The machine behind a front. Every method may block, and raises a UserError that a client may be shown."""

    def offers(self) -> list[Offer]: ...

    def describe(self, offer: Offer) -> ProviderInfo:
        """More than `offer.info` tells, at the cost of reading the model's files."""

    def plan(self, offer: Offer, held: Sequence[Memory]) -> LoadPlan:
        """`held` is what each loaded model was planned to take."""
