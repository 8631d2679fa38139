"""A model of any size with random weights, made on the device: for checking kernels and timing them."""

from typing import Any

import torch
from torch import Tensor

from llama_wizard.architecture import ModelSpec, spec_from
from llama_wizard.architecture.parts import NormPart, Part, VectorPart
from llama_wizard.footprint import held_rows
from llama_wizard.inventory.contents import StoredAs
from llama_wizard.providers.reference.kernels.gpu.card import seeded_generator
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.loading.load import LoadedModel, bind_to_new_state, compile_model
from llama_wizard.providers.reference.model.decision import Decision, Device, Settings, decide
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import quantize
from llama_wizard.providers.reference.model.weights import LayerWeights, Linear, Norm, Stage, Weights
from llama_wizard.schemes import Scheme

_NAME = "a random model"
_TABLE_STRIDE = 32


def llama_spec(config: dict[str, Any]) -> ModelSpec:
    return spec_from({"model_type": "llama", **config}, _NAME)


def decide_for(spec: ModelSpec, settings: Settings, device: Device) -> Decision:
    return decide(_NAME, spec, StoredAs("bf16"), settings, device)


def random_model(spec: ModelSpec, decision: Decision, backend: Backend, limits: Limits) -> LoadedModel:
    """The same weights every time. It has no biases and no per-layer embeddings."""
    device = torch.device(backend.device)
    generator = seeded_generator(device)
    host_generator = torch.Generator().manual_seed(1)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def host_noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=host_generator)

    def linear(rows: int, columns: int, scheme: Scheme) -> tuple[Linear]:
        # Repeating a few rows costs the kernels as much as distinct ones, and is far quicker to quantize.
        with device:
            few = quantize(noise(min(rows, 256), columns) / columns**0.5, scheme)
            matrix = few.take_rows(torch.randperm(rows, generator=generator) % len(few.codes))
        return (Linear(scheme, rows, columns, backend.pack(matrix), None),)

    def layer(parts: list[Part]) -> LayerWeights:
        weights = LayerWeights()
        for part in parts:
            if isinstance(part, NormPart):
                weights.norms[part.role] = Norm(backend.upload(torch.ones(part.width).numpy()))
            elif isinstance(part, VectorPart):
                shape = (part.shape[-1], part.shape[0]) if part.role == "taps" else part.shape
                weights.vectors[part.role] = backend.upload(host_noise(*shape).numpy())
            else:
                weights.linears[part.role] = linear(held_rows(part), part.columns, decision.scheme)
        return weights

    layers, outer = dict(enumerate(map(layer, spec.layer_parts))), layer(spec.outer_parts)
    # Its rows overlap, so that a large table takes little time and memory. The C kernels need them apart.
    embedding = host_noise(_TABLE_STRIDE * spec.vocab_size + spec.hidden_size).half()
    embedding = embedding.as_strided((spec.vocab_size, spec.hidden_size), (_TABLE_STRIDE, 1))
    embedding = embedding if decision.device.gpu else embedding.contiguous()
    outer.linears["head"] = linear(spec.vocab_size, spec.hidden_size, decision.head)
    weights = Weights(Stage.whole(spec), {"embedding": backend.keep_table(embedding)}, layers, outer)
    return compile_model(
        bind_to_new_state(spec, weights, backend, limits, decision.cache), decision, backend, limits, 1
    )
