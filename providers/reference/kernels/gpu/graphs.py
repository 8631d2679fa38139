"""CUDA graphs of the decoder. One is cut in pieces at each collective, which runs between them as it always does.

So NCCL is never captured, a collective may visit the host, and ranks need not agree on which steps have a graph.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.ops import Exchange
from llama_wizard.providers.reference.model.weights import Collective


def leave_out(x: Tensor, collective: Collective, has_only_outputs: bool) -> Tensor:
    """An `Exchange` for start-up, when the ranks have not met yet. It gives rows of the right width."""
    return torch.nn.functional.pad(x, (0, collective.width - x.shape[1]))


@dataclass(frozen=True)
class _Cut:
    """A collective between two pieces, and the fixed rows that it reads and writes."""

    collective: Collective
    has_only_outputs: bool
    source: Tensor
    target: Tensor


@dataclass(frozen=True)
class Graph:
    pieces: list[Callable[[], None]]
    cuts: list[_Cut]

    def replay(self, tokens: int, outputs: int, exchange: Exchange) -> None:
        """A collective gets the batch's own rows, without the padding."""
        self.pieces[0]()
        for cut, piece in zip(self.cuts, self.pieces[1:], strict=True):
            if rows := outputs if cut.has_only_outputs else tokens:
                cut.target[:rows].copy_(exchange(cut.source[:rows], cut.collective, cut.has_only_outputs))
            piece()


class Recorder:
    """Captures graphs. All their collectives share one pair of buffers."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._sources = self._targets = torch.empty(0, device=card.device)

    def make_room(self, x: Tensor, collective: Collective, has_only_outputs: bool) -> Tensor:
        """The `Exchange` for a run without a graph, which must come before each capture."""
        if x.numel() > len(self._sources):
            self._sources = x.new_zeros(x.numel())
        if len(x) * collective.width > len(self._targets):
            self._targets = x.new_zeros(len(x) * collective.width)
        return leave_out(x, collective, has_only_outputs)

    def capture(self, launch: Callable[[Exchange], object]) -> Graph:
        graph = Graph([], [])

        def cut(x: Tensor, collective: Collective, has_only_outputs: bool) -> Tensor:
            source = self._sources[: x.numel()].view(x.shape).copy_(x)
            target = self._targets[: len(x) * collective.width].view(len(x), -1)
            piece.close()
            graph.cuts.append(_Cut(collective, has_only_outputs, source, target))
            graph.pieces.append(piece.enter_context(self._card.capturing()))
            return target.clone()  # the next collective writes over it

        with ExitStack() as piece:
            graph.pieces.append(piece.enter_context(self._card.capturing()))
            launch(cut)
        return graph
