"""The back end of plain torch, on any device: the reference for our kernels, and the stand-in for any that fails."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from llama_wizard import gpu_kernels
from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.gpu.checks import Check
from llama_wizard.providers.reference.kernels.interface import Compiled
from llama_wizard.providers.reference.kernels.torch_ops import TorchOps
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.decoder import decode
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import DTYPES, Matrix
from llama_wizard.providers.reference.model.pages import untouched
from llama_wizard.providers.reference.model.rope import Floats
from llama_wizard.providers.reference.model.weights import Linear
from llama_wizard.schemes import CacheFormat, Scheme


@contextmanager
def reporting_memory() -> Iterator[None]:
    """The engine imports no torch, so it knows only Python's own error for this."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from error


class TorchBackend:
    """Only the layers' products run in `compute_dtype`: GPT-NeoX breaks if more is rounded to bf16."""

    layout = None

    def __init__(
        self, device: torch.device | str, compute_dtype: torch.dtype = torch.float32, fp8_cores: bool = False
    ) -> None:
        self.device = str(device)
        self.compute_dtype = compute_dtype
        self.fp8_cores = fp8_cores
        self.checks: list[Check] = []  # what a back end with kernels of its own found when it tried them

    def uses_fp8_cores(self, scheme: Scheme) -> bool:
        return self.fp8_cores and gpu_kernels.suits_torch_fp8(scheme)

    def kernel_name(self, scheme: Scheme) -> str:
        if self.uses_fp8_cores(scheme):
            return gpu_kernels.TORCH_FP8_CORES
        return "torch-weight-only" if scheme.is_quantized else "torch"

    def pack(self, matrix: Matrix) -> dict[str, Tensor]:
        arrays = torch_linear.pack(matrix, self.uses_fp8_cores(matrix.scheme))
        # Always a copy, since a tensor from a pickle is mapped from the user's file, which may change.
        return {name: array.to(self.device, copy=True) for name, array in arrays.items()}

    def keep_table(self, table: Tensor) -> Tensor:
        return table

    def upload(self, values: Floats) -> Tensor:
        return torch.tensor(values, device=self.device)

    def allocate(self, shape: tuple[int, ...], format: CacheFormat) -> Tensor:
        dtype = torch.uint8 if format == "e4m3" else DTYPES[format]
        try:
            return (
                untouched(shape, dtype) if self.device == "cpu" else torch.zeros(shape, dtype=dtype, device=self.device)
            )
        except (OSError, OverflowError, torch.OutOfMemoryError) as error:
            raise MemoryError from error

    def multiply(self, x: Tensor, layer: Linear, is_head: bool = False) -> Tensor:
        if not len(x):
            return x.new_empty(0, layer.rows)
        if self.uses_fp8_cores(layer.scheme):
            result = torch_linear.scaled_mm(x, layer)
        else:
            # Pythia's logits are near 800, where 16 bits can't tell the likely tokens apart.
            result = torch_linear.weight_only(x, layer, torch.float32 if is_head else self.compute_dtype)
        return result if layer.bias is None else result + layer.bias

    def ops(self, model: Model, batch: Batch) -> TorchOps:
        return TorchOps(self.device, self.multiply, model.weights, batch)

    def compile(self, model: Model, limits: Limits) -> Compiled:
        @torch.inference_mode()
        @reporting_memory()
        def run(batch: Batch, rows: Floats | None = None) -> Floats:
            return decode(self.ops(model, batch), model, None if rows is None else self.upload(rows)).cpu().numpy()

        return Compiled(run)
