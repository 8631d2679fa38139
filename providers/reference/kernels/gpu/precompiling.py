"""A first pass of the self-check that only compiles, so that the kernels compile side by side and not in turn."""

from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.kernels.gpu.launching import compile_side_by_side
from llama_wizard.providers.reference.kernels.gpu.self_check import SelfCheck
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile
from llama_wizard.providers.reference.kernels.gpu.tuning import Tuner
from llama_wizard.providers.reference.model.binding import Model


class _NoTiming(Tuner):
    def _measure(self, tile: Tile, launch: Callable[[Tile], object]) -> float:
        launch(tile)
        return float("inf")


class _NoJudging(Findings):
    def agrees(
        self, kernel: str, run: Callable[[], Tensor], expected: Tensor, tolerance: float, rows: slice | None = None
    ) -> bool:
        with suppress(Exception):  # the real pass meets it again, and reports it
            run()
        return True


def precompile(model: Model, card: Card, max_tokens: int) -> None:
    """Every tile that has yet to be timed, and every kernel that the self-check will try first."""
    check = SelfCheck(model, card, _NoTiming(card), _NoJudging(card.name), max_tokens)
    compile_side_by_side(check.run, card.compiler_threads)
