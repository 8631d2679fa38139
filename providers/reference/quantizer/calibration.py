"""Measures a model's activations on a text, holding one layer at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from llama_wizard import footprint
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.errors import BadInputError, UserError
from llama_wizard.hub import Progress
from llama_wizard.inventory.contents import StoredSchemePolicy
from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.kernels.torch_ops import TorchOps
from llama_wizard.providers.reference.loading.load import bind_to_new_state
from llama_wizard.providers.reference.loading.weights import Loader
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.decoder import decode
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.operations import Attention
from llama_wizard.providers.reference.model.weights import Linear, Stage, assemble
from llama_wizard.schemes import Scheme

MOST_TOKENS = 16384
FEWEST_TOKENS = 256  # fewer say little of other texts
_SAMPLE_TOKENS = 512
_STRIP_ROWS = 512

# Takes matrices that share an input, and the sum of x.T @ x over that input's rows.
TakeMoments = Callable[[list[StoredMatrix], Tensor], None]


@dataclass
class Peaks:
    """The largest magnitudes that were seen."""

    inputs: dict[str, float] = field(default_factory=dict)  # by matrix
    attention: dict[str, list[float]] = field(default_factory=dict)  # of q, k and v, by attention module


def _add_upper_moments(moments: Tensor, x: Tensor) -> None:
    """x.T @ x is symmetric, and half of calibration's arithmetic. So this leaves out most of its lower triangle."""
    for start in range(0, len(moments), _STRIP_ROWS):
        rows = slice(start, start + _STRIP_ROWS)
        moments[rows, start:].addmm_(x[:, rows].t(), x[:, start:])


def _mirrored(moments: Tensor) -> Tensor:
    for start in range(_STRIP_ROWS, len(moments), _STRIP_ROWS):
        rows = slice(start, start + _STRIP_ROWS)
        moments[rows, :start] = moments[:start, rows].t()
    return moments


class _Observer(TorchOps):
    """Keeps the peak of each product's input, and those of q, k and v, over all the samples of one layer.

    Given `moments`, it also adds up each input's second moments there.
    """

    def __init__(
        self,
        backend: TorchBackend,
        model: Model,
        batch: Batch,
        seen: dict[str, Tensor],
        moments: dict[str, Tensor] | None,
    ) -> None:
        super().__init__(backend.device, backend.multiply, model.weights, batch)
        self._seen = seen
        self._moments = moments
        (layer,) = model.layers
        self._roles = {id(linear): role for role, fused in layer.weights.linears.items() for linear in fused}

    def _note(self, key: str, x: Tensor) -> None:
        peak = x.abs().amax()
        self._seen[key] = torch.maximum(self._seen.get(key, peak), peak)

    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
        if role := self._roles.get(id(layer)):
            self._note(role, x)
            if self._moments is not None:
                if role not in self._moments:
                    self._moments[role] = x.new_zeros(layer.columns, layer.columns)
                _add_upper_moments(self._moments[role], x)
        return super().linear(x, layer, residual)

    def split_heads(self, qkv: Tensor, attention: Attention) -> list[Tensor]:
        heads = super().split_heads(qkv, attention)
        for letter, each in zip("qkv", heads, strict=False):
            self._note(letter, each)
        return heads


def samples_of(tokens: list[int], opening: list[int], context: int) -> list[list[int]]:
    """Spread over the text. Each starts as a prompt does, since the first token's activations are the largest."""
    length = max(min(_SAMPLE_TOKENS, context) - len(opening), 1)
    starts = range(0, len(tokens), length)
    step = ceil_div(len(starts), MOST_TOKENS // _SAMPLE_TOKENS)
    return [opening + tokens[start : start + length] for start in starts[::step]]


def unseen(checkpoint: Checkpoint, matrices: list[StoredMatrix]) -> list[StoredMatrix]:
    """The matrices whose inputs calibration does not measure, such as experts."""
    if any(attention.kv_source is not None for attention in checkpoint.spec.attentions):
        raise BadInputError(
            f"{checkpoint.name} shares keys and values between layers, and calibration runs one layer at a time.",
            "Leave out --calibration.",
        )
    seen = {each.name for layer in checkpoint.model.layers for group in layer.linears.values() for each in group}
    return [each for each in matrices if each.name not in seen]


@torch.inference_mode()
def calibrate(
    checkpoint: Checkpoint, samples: list[list[int]], device: str, progress: Progress, take: TakeMoments | None = None
) -> Peaks:
    spec, backend, length, exact = checkpoint.spec, TorchBackend(device), max(map(len, samples)), Scheme("fp32")
    loader, limits = Loader(checkpoint, StoredSchemePolicy(exact, exact), backend, None), Limits(length, 1, length)
    batches = [Batch([Span.alone(sample, 0, 0, limits.capacity(footprint.state_of(spec)))]) for sample in samples]
    streams: list[Tensor | None] = [None] * len(samples)
    peaks, layers = Peaks(), checkpoint.model.layers
    size = sum(matrix.weight.size for matrix in layers[0].matrices)
    for index, stored in enumerate(layers):
        progress("Calibrating", index * size, len(layers) * size)
        stage = Stage(range(index, index + 1), has_head=False)
        model = bind_to_new_state(spec, assemble(spec, stage, dict(loader.entries(stage))), backend, limits, "fp32")
        seen: dict[str, Tensor] = {}
        moments: dict[str, Tensor] = {}
        for number, batch in enumerate(batches):
            observer = _Observer(backend, model, batch, seen, moments if take else None)
            streams[number] = decode(observer, model, streams[number])
        if not all(peak.isfinite() for peak in seen.values()):
            raise UserError(f"The activations of {stored.name} overflow on the calibration text.", "Check the model.")
        if "k" in seen:
            peaks.attention[f"{stored.name}.{spec.layers[index].mixer.module}"] = [
                float(seen[letter]) for letter in "qkv"
            ]
        peaks.inputs |= {each.name: float(seen[role]) for role, group in stored.linears.items() for each in group}
        if take:
            for role, group in stored.linears.items():
                take(group, _mirrored(moments.pop(role)))
    progress("Calibrating", len(layers) * size, len(layers) * size)
    return peaks
