"""Tunes the products and tries them against plain torch, with the kernel that prepares their inputs."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from llama_wizard.memory import ceil_div
from llama_wizard.providers.reference.kernels import torch_ops
from llama_wizard.providers.reference.kernels.gpu import experts as mixture
from llama_wizard.providers.reference.kernels.gpu import inputs, products, tiles
from llama_wizard.providers.reference.kernels.gpu.card import Card, seeded_generator
from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.kernels.gpu.inputs import Deferred, InputFormat
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile
from llama_wizard.providers.reference.kernels.gpu.tuning import Tuner
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.operations import Experts
from llama_wizard.providers.reference.model.weights import LayerWeights, Linear, Stage, Weights

ROWWISE, EXPERTS = "triton-norm-activation", "triton-experts"
TRIAL_TOKENS = (1, 3, 13, 47, 127, 1021)  # one for each of tiles.TOKEN_RANGES, and no multiple of a tile

_LARGEST_TRIAL = 2**25  # elements of a result
_TOLERANCE = 0.01
_EXPERTS_TOLERANCE = 0.03  # their inputs are rounded twice, and the reference's are not
# Two roundings of nearly the same value can differ by a whole step of the format.
_ROUNDING: dict[InputFormat, float] = {"e4m3": 0.13, "bf16": 0.01, "fp16": 0.002, "fp32": 0.001}
_NO_WEIGHTS = Weights(Stage(range(0), has_head=False), {}, {}, LayerWeights())


def in_torch(rows: Tensor | Deferred) -> Tensor:
    """Computes deferred rows without our kernel."""
    if isinstance(rows, Tensor):
        return rows
    if rows.norm:
        return torch_ops.ElementwiseOps().norm(rows.source, rows.norm)
    if rows.operation in ("copy", "rms", "layer"):
        return rows.source
    return torch_ops.ElementwiseOps().activate(rows.source, rows.operation, rows.gated)


class ProductTrials:
    """Each trial uses the model's own matrices, and noise for inputs."""

    def __init__(self, card: Card, tuner: Tuner, findings: Findings) -> None:
        self._card, self._tuner, self._findings = card, tuner, findings
        self._random = seeded_generator(card.device)
        self._reference = TorchBackend(card.device)
        self._rowwise: dict[object, bool] = {}

    def noise(self, width: int, tokens: int = 3) -> Tensor:
        return torch.randn(tokens, width, generator=self._random, device=self._card.device)

    def rowwise(self, rows: Deferred, format: InputFormat, layer: Linear | None = None) -> bool:
        """Whether `inputs.prepare` agrees. Each kind of rows is tried once."""
        limits = (bool(layer.input_scale), bool(layer.input_ceiling)) if layer else (False, False)
        if (key := (rows.operation, rows.width, format, limits)) not in self._rowwise:
            self._rowwise[key] = self._findings.agrees(
                ROWWISE,
                lambda: inputs.prepare(rows, format, layer).dequantize(),
                inputs.prepare_in_torch(in_torch(rows), format, layer).dequantize(),
                _ROUNDING[format],
            )
        return self._rowwise[key]

    def tile(self, layer: Linear, tokens: int, has_residual: bool) -> Tile | None:
        """For the range that `tokens` is in: the fastest right tile of the best kernel that has one."""
        token_range = tiles.token_range(tokens)
        tokens = max(tiles.TOKEN_RANGES[token_range], min(tokens, _LARGEST_TRIAL // layer.rows))
        arrays = {name: array for name, array in layer.arrays.items() if name != "column_order"}
        layer = replace(layer, arrays=arrays, input_scale=None, input_ceiling=None)
        x = self.noise(layer.columns, tokens)
        # Comparing takes several copies of the result, so for a large head only every few tokens are compared.
        compared = slice(None, None, ceil_div(tokens * layer.rows, _LARGEST_TRIAL) ** 2)
        for choices in tiles.candidates(self._card.gpu, layer.scheme, tokens):
            # The reference gets the same rounded inputs, so that little error needs to be allowed.
            prepared = inputs.prepare_in_torch(x, products.input_format(layer.scheme, choices[0]), layer)
            expected = self._reference.multiply(prepared.dequantize()[compared], layer)
            residual = self.noise(layer.rows, tokens) * expected.std() if has_residual else None
            expected = expected if residual is None else expected + residual[compared]
            launch = functools.partial(products.multiply, prepared, layer, residual=residual)
            name = f"{layer.scheme} {layer.rows}x{layer.columns} range {token_range}"
            rivals = products.with_rivals(choices, layer, tokens, self._card.processors)
            for tile in self._tuner.ranked(name, rivals, launch):
                kernel = f"{products.kernel_of(layer.scheme, tile)}, {layer.scheme}"
                if self._findings.agrees(kernel, functools.partial(launch, tile), expected, _TOLERANCE, compared):
                    return tile
        return None

    def experts_tile(self, experts: Experts, tokens: int, has_residual: bool) -> Tile | None:
        """The fastest tile with which routing, both products and their sum are right."""
        spec, up, down = experts.spec, experts.up, experts.down
        x, scores = self.noise(up.columns, tokens), self.noise(spec.count, tokens)
        plain = torch_ops.TorchOps(self._reference.device, self._reference.multiply, _NO_WEIGHTS, Batch([]))
        expected = plain.experts(x, scores, experts)
        residual = self.noise(up.columns, tokens) * expected.std() if has_residual else None
        expected = expected if residual is None else expected + residual
        slots = x.new_zeros(tokens, dtype=torch.int32)
        launch = functools.partial(mixture.mix, Deferred(x), scores, experts, slots, residual=residual)
        name = f"{spec.active} of {spec.count} experts {up.scheme} {down.scheme} {spec.width}x{up.columns} for {tokens}"
        for tile in self._tuner.ranked(name, mixture.candidates(self._card.gpu, experts, tokens), launch):
            trial = functools.partial(launch, tile)
            if self._findings.agrees(f"{EXPERTS}, {up.scheme}", trial, expected, _EXPERTS_TOLERANCE):
                return tile
        return None
