"""The CPU back end: a whole stage in C. Only packing needs torch."""

from typing import TYPE_CHECKING

import numpy as np

from llama_wizard.providers.reference.kernels.cpu import matrices
from llama_wizard.providers.reference.kernels.cpu.program import Program, Value, multiply
from llama_wizard.providers.reference.kernels.cpu.recorder import Recorder
from llama_wizard.providers.reference.kernels.interface import Compiled
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.decoder import decode
from llama_wizard.providers.reference.model.host_memory import zeroed
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.rope import Floats
from llama_wizard.providers.reference.model.weights import Array, Linear
from llama_wizard.schemes import CacheFormat, Scheme

if TYPE_CHECKING:
    from torch import Tensor

    from llama_wizard.providers.reference.model.matrix import Matrix

# numpy has no bf16 and no FP8, so those are held as their bits.
_DTYPES = {"e4m3": np.uint8, "bf16": np.uint16, "fp16": np.float16, "fp32": np.float32}


def _widened(rows: np.ndarray) -> Floats:
    return (rows.astype(np.uint32) << 16).view(np.float32) if rows.dtype == np.uint16 else rows.astype(np.float32)


class NativeBackend:
    """Our C kernels, for one instruction set."""

    device = "cpu"

    def __init__(self, isa: str, threads: int) -> None:
        self.isa = isa
        self.threads = threads
        self.layout = matrices.layout_name(isa)

    def kernel_name(self, scheme: Scheme) -> str:
        return matrices.kernel_name(self.isa, scheme)

    def pack(self, matrix: "Matrix") -> dict[str, Array]:
        from llama_wizard.providers.reference.kernels.cpu import layout

        return {name: np.asarray(array) for name, array in layout.pack(matrix, self.isa).items()}

    def keep_table(self, table: "Tensor") -> Array:
        import torch

        return (table.view(torch.uint16) if table.dtype == torch.bfloat16 else table).numpy()

    def upload(self, values: Floats) -> Array:
        return values

    def allocate(self, shape: tuple[int, ...], format: CacheFormat) -> Array:
        try:
            return zeroed(shape, _DTYPES[format])
        except (OSError, OverflowError) as error:
            raise MemoryError from error

    def multiply(self, x: "Tensor", layer: Linear, is_head: bool = False) -> "Tensor":
        """One product, for a model that transformers runs."""
        import torch

        return torch.from_numpy(multiply(self.isa, self.threads, x.contiguous().numpy(), layer))

    def compile(self, model: Model, limits: Limits) -> Compiled:
        recorder, stage = Recorder(model), model.weights.stage
        given = Value(model.spec.hidden_size) if stage.layers.start else None
        decode(recorder, model, given)
        program = Program(recorder.steps, limits.max_step_tokens)

        def run(batch: Batch, rows: Floats | None = None) -> Floats:
            count = len(batch.tokens)
            for value, table, factor in recorder.lookups:
                np.multiply(_widened(table[batch.tokens]), factor, out=program.buffers[value][:count])
            if given:
                program.buffers[given][:count] = rows
            program.run(self.isa, self.threads, batch)
            return program.output[: len(batch.output_rows) if stage.has_head else count]

        return Compiled(run)
