"""Replicas on Ray Serve behind the provider protocol."""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from llama_wizard.errors import UserError
from llama_wizard.generation import Request
from llama_wizard.providers.protocol import ProviderInfo, Reporter, Sink
from llama_wizard.providers.ray.cluster import joined_cluster, private_cluster
from llama_wizard.providers.ray.config import RayConfig
from llama_wizard.units import counted

_SECONDS_BETWEEN_PROBES = 1
_SILENT_SECONDS = 60
_NO_REPLICA = "No replica is running."
_TRY_AGAIN = "Try again: Ray replaces a replica that stops."


def _explained(error: Exception) -> Exception:
    from ray.exceptions import RayError, RayTaskError

    if isinstance(error, RayTaskError):
        return error.cause if isinstance(error.cause, UserError) else error
    return UserError("The replica that had this request stopped.", _TRY_AGAIN) if isinstance(error, RayError) else error


class RayProvider:
    """Deploys replicas of the bundled engine, and streams each request's answer from one of them."""

    def __init__(self, config: RayConfig, reporter: Reporter) -> None:
        config.download(reporter)
        reporter.progress("Starting the replicas", 0, None)
        with ExitStack() as cleanup:
            cleanup.enter_context(
                joined_cluster(config.address) if config.address else private_cluster(config.most_replicas)
            )
            from llama_wizard.providers.ray.application import deployed  # Ray reads its variables when it is imported

            logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
            self._application = cleanup.enter_context(deployed(config, reporter))
            self._streams = self._application.handle.options(method_name="generate", stream=True)
            self.info = self._described(config, self._application.handle.info.remote().result())
            self._cleanup = cleanup.pop_all()
        self._answers: dict[Future[None], Sink] = {}
        self._fault: str | None = None
        self._warn = reporter.warn
        # Replicas that each drew from torch_seed would repeat one another's samples.
        self._seeds = random.Random(config.torch_seed)
        self._probed, self._closed = time.monotonic(), threading.Event()
        self._lock = threading.RLock()  # no answer may start once all have been ended
        self._loop = asyncio.new_event_loop()
        self._threads = [threading.Thread(target=run, daemon=True) for run in (self._loop.run_forever, self._watch)]
        for thread in self._threads:
            thread.start()

    @staticmethod
    def _described(config: RayConfig, one: ProviderInfo) -> ProviderInfo:
        least = f"{config.replicas} to " if config.most_replicas > config.replicas else ""
        replicas = f"{least}{counted(config.most_replicas, 'replica')}"
        cluster = f"the cluster at {config.address}" if config.address else "this machine"
        return replace(
            one,
            summary=f"{one.summary} Ray keeps {replicas} of that on {cluster}.",
            memory_bytes=None,
            max_batch_size=config.max_batch_size * config.most_replicas,
        )

    def submit(self, request: Request, sink: Sink) -> Callable[[], None]:
        """Only a replica has the tokenizer, so a bad request reaches the sink as its first event."""
        with self._lock:
            self._require_replica()
            if request.sampling.seed is None:
                request = replace(request, sampling=replace(request.sampling, seed=self._seeds.getrandbits(63)))
            answer = asyncio.run_coroutine_threadsafe(self._forward(request, sink), self._loop)
            self._answers[answer] = sink
        answer.add_done_callback(self._answers.pop)

        def cancel() -> None:
            answer.cancel()

        return cancel

    async def _forward(self, request: Request, sink: Sink) -> None:
        stream = self._streams.remote(request)
        try:
            async for events in stream:
                for event in events:
                    sink(event)
        except asyncio.CancelledError:
            stream.cancel()
            raise
        except Exception as error:
            stream.cancel()
            sink(_explained(error))

    def _call(self, method: str, *arguments: object) -> Any:
        self._require_replica()
        try:
            return self._application.handle.options(method_name=method).remote(*arguments).result()
        except Exception as error:
            raise _explained(error) from None

    def tokenize(self, request: Request, add_special_tokens: bool = True) -> list[int]:
        return list(self._call("tokenize", request, add_special_tokens))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self._call("detokenize", tokens))

    def _require_replica(self) -> None:
        if fault := self.fault():
            raise UserError(fault, "Start the model again." if self._closed.is_set() else _TRY_AGAIN)

    def _end_answers(self, fault: str) -> None:
        with self._lock:
            self._fault = fault
            for answer, sink in list(self._answers.items()):
                if answer.cancel():
                    with suppress(RuntimeError):  # its reader's event loop has closed
                        sink(UserError(fault))

    def _watch(self) -> None:
        """Ray would keep a request waiting for ever while it has no replica."""
        while not self._closed.wait(_SECONDS_BETWEEN_PROBES):
            with suppress(Exception):  # if the status stays unreadable, that is reported as a fault
                if self._application.running_replicas():
                    self._fault = None
                else:
                    self._end_answers(_NO_REPLICA)
                self._probed = time.monotonic()
                for note in self._application.new_notes():
                    self._warn(f"A new replica can't start. {note}" if isinstance(note, UserError) else note)

    def fault(self) -> str | None:
        if self._closed.is_set():
            return "The model has been unloaded."
        return "The Ray cluster does not answer." if time.monotonic() - self._probed > _SILENT_SECONDS else self._fault

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._end_answers("The model has been unloaded.")
        # Let the cancellations be sent before Ray shuts down.
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.05), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        for thread in self._threads:
            thread.join(5)
        self._cleanup.close()
