"""Quantizes a checkpoint's matrices on the card, since a model that runs there has no weight cache to start from."""

from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.model.matrix import Matrix, quantize
from llama_wizard.schemes import Scheme

_TRIAL_SIZE = 128, 512
_TOLERANCE = 0.02  # of the rounding error's size. The codes themselves may differ, wherever two scales nearly tie.


class CardQuantizer:
    """As `matrix.quantize`, from host memory to host memory. The host stands in if the card disagrees or is full."""

    def __init__(self, device: str, warn: Callable[[str], None]) -> None:
        self._device, self._warn = torch.device(device), warn
        self._passed: dict[Scheme, bool] = {}

    def _on_card(self, weight: Tensor, scheme: Scheme) -> Matrix:
        with self._device:
            matrix = quantize(weight.to(self._device), scheme)
        arrays: dict[str, Any] = {name: array.cpu() for name, array in matrix.arrays.items()}
        return replace(matrix, **arrays)

    def _try(self, scheme: Scheme) -> bool:
        weight = torch.randn(_TRIAL_SIZE, generator=torch.Generator().manual_seed(0))

        def error(matrix: Matrix) -> Tensor:
            return torch.dist(matrix.dequantize(), weight)[None]

        findings, expected = Findings(str(self._device)), error(quantize(weight, scheme))
        if findings.agrees(
            f"Quantizing to {scheme}", lambda: error(self._on_card(weight, scheme)), expected, _TOLERANCE
        ):
            return True
        self._warn(findings.checks()[0].warning)
        return False

    def __call__(self, weight: Tensor, scheme: Scheme, threads: Executor | None = None) -> Matrix:
        if scheme.is_quantized:
            with suppress(torch.OutOfMemoryError):
                if scheme not in self._passed:
                    self._passed[scheme] = self._try(scheme)
                if self._passed[scheme]:
                    matrix = self._on_card(weight, scheme)
                    torch.cuda.empty_cache()  # or weights would settle inside these blocks, and waste the rest of them
                    return matrix
        return quantize(weight, scheme, threads)
