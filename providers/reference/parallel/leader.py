"""Rank 0, which lives in the provider's process and makes all the ranks look like one model to the engine."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import torch

from llama_wizard import hardware
from llama_wizard.errors import MachineError, describe_os_error
from llama_wizard.hub import Progress, ignore_progress
from llama_wizard.providers.reference.kernels.machine import find_device
from llama_wizard.providers.reference.loading.load import LoadedModel, Settings, load_model
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.forward import Cache
from llama_wizard.providers.reference.model.link import Link
from llama_wizard.providers.reference.model.shares import rank_threads
from llama_wizard.providers.reference.parallel.devices import rank_devices
from llama_wizard.providers.reference.parallel.follower import describe_failure
from llama_wizard.providers.reference.parallel.orders import Connect, Copy, Load, Loaded, Order, RunBatch
from llama_wizard.providers.reference.parallel.processes import Followers
from llama_wizard.schemes import CacheFormat
from llama_wizard.state import Kind


class Ranks:
    """The leader's handle on all the ranks. A size of 1 starts no process and no process group."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._link = Link(0, size)
        self._followers = Followers(size, self._link.abort)
        self._models = 0
        self._private = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def fault(self) -> str | None:
        return self._followers.failure.problem if self._followers.failure else None

    def close(self) -> None:
        self._followers.close()
        self._link.close()
        self._private.close()

    @contextmanager
    def together(self, order: Order) -> Iterator[None]:
        """The followers carry out `order` while the body does the leader's part. Any failure is the end of them."""
        self._followers.require_alive()
        try:
            for rank in range(1, self.size):
                self._followers.tell(rank, order)
            yield
        except Exception as error:
            raise self._followers.fail(describe_failure(0, self.size, error), may_be_an_effect=True) from error
        self._followers.require_alive()  # an aborted card returns whatever its buffers held

    def _connect(self, device: torch.device) -> None:
        try:
            meeting = Path(self._private.enter_context(tempfile.TemporaryDirectory(prefix="llama-wizard-")), "ranks")
        except OSError as error:
            problem = f"Can't make a temporary folder for the ranks to meet in: {describe_os_error(error)}."
            raise MachineError(problem, "Set TMPDIR to a folder that can be written.") from error
        with self.together(Connect(meeting)):
            self._link.connect(meeting, device)
        if device.type == "cpu":  # gloo has done with it, while NCCL's monitor goes on reading it
            self._private.close()

    def load(
        self,
        name: str,
        folder: Path,
        settings: Settings,
        warn: Callable[[str], None],
        progress: Progress = ignore_progress,
    ) -> LoadedModel:
        """As `load_model`. Its sizes are those of all the ranks together. After an error, only `close` is left."""
        if self.size == 1:
            return load_model(name, folder, settings, warn, progress)
        said: set[str] = set()

        def warn_once(message: str) -> None:
            if message not in said:
                said.add(message)
                warn(message)

        def watched_progress(task: str, done: int, total: int | None) -> None:
            self._followers.require_alive()
            progress(task, done, total)

        threads = rank_threads(settings.threads or hardware.usable_threads(), self.size)
        devices = rank_devices(find_device(settings.device).name, self.size)
        each = [replace(settings, device=str(device), threads=threads) for device in devices]
        self._followers.start()
        for rank in range(1, self.size):
            self._followers.tell(rank, Load(name, folder, each[rank]))
        own = load_model(name, folder, each[0], warn_once, watched_progress, self._link)
        others = cast(list[Loaded], self._followers.replies())
        for message in (message for other in others for message in other.warnings):
            warn_once(message)
        if not self._link.is_connected:
            self._connect(devices[0])

        number, self._models = self._models, self._models + 1
        return replace(
            own,
            cache=_SplitCache(self, number, own.cache),
            sample=_SplitCall(self, number, own.sample) if own.sample else None,
            forward=_SplitCall(self, number, own.forward),
            prepare=None,  # followers get a step together with its tokens
            weights_bytes=own.weights_bytes + sum(other.weights_bytes for other in others),
            kv_cache_bytes=own.kv_cache_bytes + sum(other.kv_cache_bytes for other in others),
        )


class _SplitCall:
    """The leader's `Forward`, or its `sample`, with every follower taking the same step."""

    def __init__(self, ranks: Ranks, model: int, own: Callable[..., Any]) -> None:
        self._ranks, self._model, self._own = ranks, model, own

    def __call__(self, batch: Batch, *more: object) -> Any:
        with self._ranks.together(RunBatch(self._model, batch.spans)):
            return self._own(batch, *more)


@dataclass(frozen=True)
class _SplitCache:
    ranks: Ranks
    model: int
    own: Cache

    @property
    def format(self) -> CacheFormat:
        return self.own.format

    def copy_block(self, source: int, target: int) -> None:
        with self.ranks.together(Copy(self.model, Kind.PAGES, source, target)):
            self.own.copy_block(source, target)

    def copy_window_block(self, source: int, target: int) -> None:
        with self.ranks.together(Copy(self.model, Kind.WINDOW, source, target)):
            self.own.copy_window_block(source, target)

    def copy_slot(self, source: int, target: int) -> None:
        with self.ranks.together(Copy(self.model, Kind.RECURRENT, source, target)):
            self.own.copy_slot(source, target)
