"""Finds how large a model's activations get on a text, holding one layer at a time."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from llama_wizard.checkpoint.inventory import Holding
from llama_wizard.errors import UserError
from llama_wizard.hub import Progress
from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.kernels.interface import Model
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend, TorchOps
from llama_wizard.providers.reference.loading.weights import Loader
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.decoder import Attention, Linear, decode_layer
from llama_wizard.providers.reference.model.kv_cache import KVCache
from llama_wizard.providers.reference.model.matrix import peak_of
from llama_wizard.schemes import Scheme

MOST_TOKENS = 16384
FEWEST_TOKENS = 256  # below this, the peaks say little of other texts
_SAMPLE_TOKENS = 512


@dataclass
class Peaks:
    inputs: dict[str, float] = field(default_factory=dict)  # by matrix
    attention: dict[str, list[float]] = field(default_factory=dict)  # of q, k and v, by attention module


class _Observer(TorchOps):
    """Notes the peak of each product's input in turn, and those of q, k and v."""

    def __init__(self, backend: TorchBackend, model: Model, batch: Batch) -> None:
        super().__init__(backend, model, batch)
        self.seen: list[float] = []

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        self.seen.append(peak_of(x))
        return self.backend.multiply(x, layer) + (0 if residual is None else residual)

    def split_heads(self, qkv: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
        parts = super().split_heads(qkv, attention)
        self.seen += map(peak_of, parts)
        return parts


def samples_of(tokens: list[int], opening: list[int], context: int) -> list[list[int]]:
    """Spread over the text. Each starts as a prompt does, since the first token's activations are the largest."""
    length = max(min(_SAMPLE_TOKENS, context) - len(opening), 1)
    starts = range(0, len(tokens), length)
    step = ceil_div(len(starts), MOST_TOKENS // _SAMPLE_TOKENS)
    return [opening + tokens[start : start + length] for start in starts[::step]]


@torch.inference_mode()
def measure_peaks(checkpoint: Checkpoint, samples: list[list[int]], device: torch.device, progress: Progress) -> Peaks:
    spec, backend, length, exact = checkpoint.spec, TorchBackend(device), max(map(len, samples)), Scheme("fp32")
    loader = Loader(checkpoint, Holding(exact, exact, as_stored=False), backend, length)
    blocks = list(range(ceil_div(length, BLOCK_TOKENS)))
    model = Model(spec, None, KVCache(replace(spec, layers=1), len(blocks), "fp32", device))  # type: ignore[arg-type]
    embedding = checkpoint.mapped(checkpoint.model.embedding)
    streams = [embedding[sample].to(device, torch.float32) * spec.embedding_scale for sample in samples]
    peaks, layers = Peaks(), checkpoint.model.layers
    size = sum(matrix.weight.size for matrix in layers[0].matrices)
    for index, stored in enumerate(layers):
        progress("Calibrating", index * size, len(layers) * size)
        layer, seen = loader.layer(index), []
        layer = replace(layer, attention=replace(layer.attention, index=0))
        for number, sample in enumerate(samples):
            observer = _Observer(backend, model, Batch([Span(sample, 0, blocks, 0)]))
            streams[number] = decode_layer(observer, spec, layer, streams[number])
            seen.append(observer.seen)
        largest = torch.tensor(seen).amax(0)
        if not largest.isfinite().all():
            raise UserError(f"The activations of {stored.name} overflow on the calibration text.", "Check the model.")
        qkv, *heads, output, up, down = largest.tolist()
        peaks.attention[f"{stored.name}.{spec.names.attention}"] = heads
        peaks.inputs |= {part.name: qkv for part in stored.qkv} | {part.name: up for part in stored.up}
        peaks.inputs |= {stored.attention_output.name: output, stored.down.name: down}
    progress("Calibrating", len(layers) * size, len(layers) * size)
    return peaks
