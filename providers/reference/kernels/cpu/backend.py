"""The CPU back end: the whole forward pass in C."""

import torch
from torch import Tensor

from llama_wizard.providers.reference.kernels.cpu import layout, matrices
from llama_wizard.providers.reference.kernels.cpu.program import Program, Value, multiply
from llama_wizard.providers.reference.kernels.cpu.recorder import Recorder
from llama_wizard.providers.reference.kernels.interface import Model
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.decoder import Linear, decode
from llama_wizard.providers.reference.model.forward import Forward, Logits
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import Matrix
from llama_wizard.schemes import Scheme


class NativeBackend:
    device = torch.device("cpu")

    def __init__(self, isa: str, threads: int) -> None:
        self.isa = isa
        self.threads = threads
        self.layout = matrices.layout_name(isa)

    def kernel_name(self, scheme: Scheme) -> str:
        return matrices.kernel_name(self.isa, scheme)

    def pack(self, matrix: Matrix) -> dict[str, Tensor]:
        return layout.pack(matrix, self.isa)

    def multiply(self, x: Tensor, layer: Linear, is_head: bool = False) -> Tensor:
        return torch.from_numpy(multiply(self.isa, self.threads, x.contiguous().numpy(), layer))

    def compile(self, model: Model, limits: Limits) -> Forward:
        recorder = Recorder(model)
        decode(recorder, model.spec, model.weights, Value(model.spec.hidden_size))
        program = Program(recorder.steps, limits.max_step_tokens)
        embedded, logits = program.input, program.output

        def forward(batch: Batch) -> Logits:
            # Row by row, since a larger copy would wake torch's threads to spin against ours.
            for row, token in enumerate(batch.tokens):
                embedded[row] = model.weights.embedding[token].float().numpy()
            if model.spec.embedding_scale != 1:
                embedded[: len(batch.tokens)] *= model.spec.embedding_scale
            program.run(self.isa, self.threads, batch)
            return logits[: len(batch.output_rows)]

        return forward
