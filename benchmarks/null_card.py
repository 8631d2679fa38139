"""A card that computes nothing, on torch's `meta` device. It shows what the host does, and what memory a step takes."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton.runtime.interpreter
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llama_wizard.architecture import ModelSpec
from llama_wizard.hardware import Gpu
from llama_wizard.providers.reference.kernels.gpu.backend import TritonBackend
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.kernels.torch_ops import TorchOps
from llama_wizard.providers.reference.loading.load import LoadedModel
from llama_wizard.providers.reference.loading.synthetic import decide_for, random_model
from llama_wizard.providers.reference.model.decision import Device, Settings
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.schemes import Scheme


class NullCard(Card):
    """An H100 in name, whose results are random. It notes each "launch", "replay" and "wait" in `events`."""

    processors = 132
    compiler_threads = 1

    def __init__(self) -> None:
        super().__init__(torch.device("meta"), Gpu("A null card", (9, 0), 80 * 2**30))
        self.events: list[str] = []
        self.on_event: Callable[[str], None] = self.events.append

    def active(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def upload(self, source: Tensor, target: Tensor | None = None) -> Tensor:
        assert source.is_cpu and (target is None or target.shape == source.shape)
        pinned = source.clone()
        return torch.empty_like(pinned, device=self.device) if target is None else target

    def download(self, source: Tensor) -> Tensor:
        result = torch.randint(256, source.shape, dtype=source.dtype)
        self.on_event("wait")
        return result

    def seconds(self, launch: Callable[[], object]) -> float:
        launch()
        return 1.0

    def warm_up(self, launch: Callable[[], object]) -> None:
        launch()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Callable[[], None]]:
        yield lambda: self.on_event("replay")

    @contextlib.contextmanager
    def plugged_in(self) -> Iterator[None]:
        """Inside, a kernel only checks that its tensors are on the card, and every self-check passes."""

        def launch(kernel: Any, *arguments: object, **options: object) -> None:
            places = {each.device for each in (*arguments, *options.values()) if isinstance(each, Tensor)}
            assert places == {self.device}, f"{kernel.__name__} was given a tensor in host memory"
            self.on_event("launch")

        def agrees(findings: Findings, kernel: str, run: Callable[[], Tensor], *more: object, **named: object) -> bool:
            run()
            return True

        with (
            mock.patch.object(triton.JITFunction, "run", launch),
            mock.patch.object(triton.runtime.interpreter.InterpretedFunction, "run", launch),
            mock.patch.object(Findings, "agrees", agrees),
            mock.patch.object(TorchOps, "experts", lambda ops, x, *more: x.clone()),  # it would read the routing
        ):
            yield

    def load(self, spec: ModelSpec, scheme: Scheme, limits: Limits) -> LoadedModel:
        """Through the real back end. Call it while plugged in."""

        def refuse(warning: str) -> None:
            raise RuntimeError(warning)

        decision = decide_for(spec, Settings(limits=limits, scheme=scheme), Device("cuda:0", self.gpu))
        return random_model(spec, decision, TritonBackend(self, torch.bfloat16, refuse), limits)


class PeakBytes(TorchDispatchMode):
    """Follows the tensors that are made on the null card while it is entered."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def _free(self, size: int) -> None:
        self.held -= size

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operation(*arguments, **(options or {}))
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, Tensor)
                and tensor.is_meta
                and (storage := tensor.untyped_storage()) not in self._known
            ):
                self._known.add(storage)
                self.held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result
