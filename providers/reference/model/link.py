"""The collectives within a step, over torch.distributed: NCCL between cards, gloo between CPU processes."""

import os
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.nn.functional import pad

from llama_wizard.errors import MachineError

_LOOPBACK = "127.0.0.1"
_MEETING_TIMEOUT = timedelta(seconds=60)
_EXCHANGE_TIMEOUT = timedelta(seconds=600)  # for a rank that hangs. One that dies is noticed at once.


def require_support(device: torch.device) -> None:
    distributed, name = torch.distributed, "NCCL" if device.type == "cuda" else "gloo"
    if not (distributed.is_available() and distributed.is_backend_available(name.lower())):
        raise MachineError(
            f"tensor_parallel_size needs {name}, and torch {torch.__version__} was built without it.",
            "Set tensor_parallel_size to 1, or use a Linux build of torch.",
        )


class Link:
    """One rank's end of the group. It is not torch's default group, which belongs to the program that embeds us."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._group: Any = None

    @property
    def is_connected(self) -> bool:
        return self._group is not None

    def connect(self, meeting: Path, device: torch.device) -> None:
        """Ranks meet through a file, so that nothing listens for them but the transport, on loopback."""
        distributed: Any = torch.distributed
        store = distributed.FileStore(str(meeting), self.size)
        store.set_timeout(_MEETING_TIMEOUT)
        if device.type == "cuda":
            # NCCL is set up only by variables. The second keeps its watchdog from ending the server on an error.
            os.environ.update(NCCL_SOCKET_IFNAME="lo", TORCH_NCCL_ASYNC_ERROR_HANDLING="2")
            kind = distributed.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = distributed.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname=_LOOPBACK)]
        options._timeout = _MEETING_TIMEOUT
        self._group = kind(store, self.rank, self.size, options)
        self.add_up(torch.ones(1, device=device)).item()  # NCCL connects at its first use

    def add_up(self, x: Tensor) -> Tensor:
        """In place."""
        options = torch.distributed.AllreduceOptions()
        options.timeout = _EXCHANGE_TIMEOUT
        self._group.allreduce([x], options).wait()
        return x

    def collect(self, x: Tensor) -> list[Tensor]:
        options = torch.distributed.distributed_c10d.AllgatherOptions()  # type: ignore[attr-defined]
        options.timeout = _EXCHANGE_TIMEOUT
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self._group.allgather([parts], [x], options).wait()
        return parts

    def abort(self) -> None:
        """Frees a card that waits for a dead rank. gloo needs no telling, since its sockets close."""
        if self._group is not None:
            self._group.abort()

    def close(self) -> None:
        self._group = None


@dataclass(frozen=True)
class Sum:
    """Of every rank's rows."""

    link: Link
    width: int

    def __call__(self, x: Tensor) -> Tensor:
        return self.link.add_up(x.contiguous()) if len(x) else x


@dataclass(frozen=True)
class Gather:
    """Every rank's columns, side by side."""

    link: Link
    parts: list[range]

    @property
    def width(self) -> int:
        return self.parts[-1].stop

    def __call__(self, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(0, self.width)
        padded = self.link.collect(pad(x, (0, max(map(len, self.parts)) - x.shape[1])).contiguous())
        return torch.cat([each[:, : len(part)] for each, part in zip(padded, self.parts, strict=True)], dim=1)
