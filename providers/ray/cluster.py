"""Joins a Ray cluster, or starts a private one that reaches no other machine."""

import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import psutil

from llama_wizard import hardware
from llama_wizard.errors import MachineError, UserError
from llama_wizard.providers.built_in import RAY_REQUIREMENT
from llama_wizard.providers.ray.config import RayConfig
from llama_wizard.providers.reference.kernels.machine import this_machine

LOGS = "Ray's logs, in /tmp/ray unless RAY_TMPDIR is set, say why."

_OBJECT_STORE_BYTES = 2**27  # only requests pass through it, and by default it takes 30% of the memory
_CLUSTER_THREADS = 4
_MOST_STARTS = 3
# Ray counts Apple's, Intel's and MetaX's as GPUs too, and our engine would ask them for CUDA.
_OTHER_GPU = re.compile(r"accelerator_type:(Apple|M\d(-[A-Z][a-z]+)?$|Intel|MX)")
# psutil signals no process that has merely taken over one of these ids.
_REAPER = """
import contextlib, psutil, sys
family = [psutil.Process(pid) for pid in map(int, sys.argv[1:]) if psutil.pid_exists(pid)]
sys.stdin.read()
for process in family:
    with contextlib.suppress(psutil.Error):
        process.kill()
"""
_EVERYWHERE = {"RAY_USAGE_STATS_ENABLED": "0"}


@dataclass(frozen=True)
class Share:
    """The resources that one replica gets."""

    cpus: int  # as Ray counts them
    gpus: float
    threads: int | None
    device: str


@contextmanager
def _keeping_signals() -> Iterator[None]:
    """Ray replaces the handler of SIGTERM with one that fails the process."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _import_ray() -> Any:
    try:
        import ray.serve
    except ImportError as error:
        raise MachineError(f"Ray Serve can't be imported: {error}", f"Run `pip install '{RAY_REQUIREMENT}'`.") from None
    if ray.is_initialized():
        raise UserError("This process is connected to Ray already.", "Close that connection first.")
    return ray


def _init(ray: Any, address: str, problem: str, fix: str, **options: object) -> None:
    try:
        with _keeping_signals():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:  # some of Ray's have no type of their own
        cause = str(error).strip().partition("\n")[0][:300]
        raise UserError(f"{problem}: {cause}", fix) from error


def _start_here(ray: Any, cpus: int, others: set[psutil.Process]) -> None:
    """Ray gives its agents a fixed 15 seconds, which a busy disk can use up. They are quicker the next time."""
    gpus = sum(gpu.platform != "mps" for gpu in this_machine().usable_gpus())
    options = {"include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
    for starts_left in reversed(range(_MOST_STARTS)):
        try:
            _init(ray, "local", "Ray did not start", LOGS, num_cpus=cpus, num_gpus=gpus, **options)
            return
        except UserError as error:
            ray.shutdown()
            for child in set(psutil.Process().children()) - others:
                with suppress(psutil.Error):
                    for process in (*child.children(recursive=True), child):
                        process.kill()
            if not starts_left or "timed out" not in error.problem:
                raise


def _start_reaper(others: set[psutil.Process]) -> "subprocess.Popen[bytes]":
    """Ends Ray's agents when its input closes. If we are killed, they would go on for over a minute."""
    children = set(psutil.Process().children()) - others
    agents = [str(agent.pid) for child in children if child.name() == "raylet" for agent in child.children()]
    command = [sys.executable, "-P", "-c", _REAPER, *agents]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)


@contextmanager
def private_cluster(cpus: int) -> Iterator[str]:
    """Yields a new cluster's address. Whoever reaches Ray can run code, so it stays on loopback and takes a token."""
    variables = _EVERYWHERE | {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for loopback, on every system
        "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program starves the replicas
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }
    with ExitStack() as cleanup:
        os.environ.update(variables)  # never restored, since Ray keeps the first token that a process reads
        ray = _import_ray()
        cleanup.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        others, last = set(psutil.Process().children()), cleanup.enter_context(ExitStack())
        cleanup.callback(ray.shutdown)
        # Without the dashboard, Ray's API server only runs the usage module. Even with reporting off, the module asks
        # the metadata addresses of three clouds where it is, and no option stops it.
        with mock.patch("ray._private.node.Node.start_api_server", lambda node, **_: setattr(node, "_webui_url", "")):
            _start_here(ray, cpus, others)
        last.enter_context(_start_reaper(others))
        yield ray.get_runtime_context().gcs_address


@contextmanager
def joined_cluster(address: str) -> Iterator[str]:
    os.environ.update(_EVERYWHERE)
    ray = _import_ray()
    fix = "Run this on one of its nodes, where `ray status` works, or remove `address` for a private cluster."
    try:
        _init(ray, address, f"Can't join the Ray cluster at {address}", fix)
        yield ray.get_runtime_context().gcs_address
    finally:
        ray.shutdown()


def _gpus_of(node: dict[str, float]) -> int:
    return 0 if any(map(_OTHER_GPU.match, node)) else int(node.get("GPU", 0))


def share_of(config: RayConfig, nodes: list[dict[str, float]]) -> Share:
    """`nodes` holds the resources of each."""
    has_gpus = any(map(_gpus_of, nodes))
    gpus = config.gpus_per_replica
    if gpus is None:
        wants_gpus = config.device == "cuda" or (config.device == "auto" and has_gpus)
        gpus = config.tensor_parallel_size if wants_gpus else 0
    # A replica without GPUs may still see those of the others.
    device = "cuda" if gpus else "cpu" if config.device == "auto" and has_gpus else config.device
    if not config.address:
        return Share(1, gpus, config.threads or max(1, hardware.usable_threads() // config.most_replicas), device)
    largest = int(max(node.get("CPU", 0) for node in nodes))
    threads = config.threads or (1 if gpus else min(_CLUSTER_THREADS, largest or _CLUSTER_THREADS))
    return Share(threads, gpus, threads, device)


def places_for(share: Share, nodes: list[dict[str, float]]) -> int:
    """How many replicas these nodes can hold. A share of a GPU never spans two."""

    def places(node: dict[str, float]) -> int:
        by_cpus, gpus = int(node.get("CPU", 0) // share.cpus), _gpus_of(node)
        if not share.gpus:
            return by_cpus
        return min(by_cpus, gpus * int(1 / share.gpus) if share.gpus < 1 else gpus // int(share.gpus))

    return sum(map(places, nodes))
