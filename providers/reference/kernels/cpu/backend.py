"""The CPU back end: the whole forward pass in C."""

import torch
from torch import Tensor

from llama_wizard.providers.reference.batch import Batch
from llama_wizard.providers.reference.decoder import decode
from llama_wizard.providers.reference.kernels.cpu import layout
from llama_wizard.providers.reference.kernels.cpu.program import Program, Recorder, Value
from llama_wizard.providers.reference.kernels.interface import Forward, Logits, Model
from llama_wizard.providers.reference.quantize import Matrix
from llama_wizard.schemes import Scheme


class NativeBackend:
    device = torch.device("cpu")

    def __init__(self, isa: str, threads: int) -> None:
        self.isa = isa
        self.threads = threads
        self.layout = layout.layout_name(isa)

    def kernel_name(self, scheme: Scheme) -> str:
        return "avx512" if scheme.format == "fp16" and self.isa == "avx512-bf16" else self.isa

    def pack(self, matrix: Matrix) -> dict[str, Tensor]:
        return layout.pack(matrix, self.isa)

    def compile(self, model: Model, max_tokens: int) -> Forward:
        recorder = Recorder(model)
        decode(recorder, model.spec, model.weights, Value(model.spec.hidden_size))
        program = Program(recorder.steps, max_tokens)
        logits = program.output.numpy()

        def forward(batch: Batch) -> Logits:
            # Row by row, since a larger copy would wake torch's threads to spin against ours.
            for row, token in enumerate(batch.tokens):
                program.input[row] = model.weights.embedding[token]
            program.run(self.isa, self.threads, batch)
            return logits[: len(batch.output_rows)]

        return forward
