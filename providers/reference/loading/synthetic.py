"""A Llama of any size with random weights, made on the device: for checking kernels and timing them."""

from typing import Any

import torch

from llama_wizard.architecture import spec_from
from llama_wizard.architecture.parts import MatrixPart, NormPart, Part
from llama_wizard.checkpoint.inventory import StoredAs
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.loading.load import LoadedModel, bind_to_new_state, compile_model
from llama_wizard.providers.reference.model.decision import Decision, Device, Settings, decide
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import quantize
from llama_wizard.providers.reference.model.weights import LayerWeights, Linear, Norm, Stage, Weights
from llama_wizard.schemes import Scheme

_NAME = "a random model"


def decide_for(config: dict[str, Any], settings: Settings, device: Device) -> Decision:
    return decide(_NAME, spec_from({"model_type": "llama", **config}, _NAME), StoredAs("bf16"), settings, device)


def random_llama(config: dict[str, Any], decision: Decision, backend: Backend, limits: Limits) -> LoadedModel:
    spec, device = spec_from({"model_type": "llama", **config}, _NAME), torch.device(backend.device)
    generator = torch.Generator(device).manual_seed(0)

    def linear(rows: int, columns: int, scheme: Scheme) -> tuple[Linear]:
        # Repeating a few rows costs the kernels as much as distinct ones, and is far quicker to quantize.
        with device:
            few = quantize(torch.randn(min(rows, 256), columns, generator=generator) / columns**0.5, scheme)
            matrix = few.take_rows(torch.randperm(rows, generator=generator) % len(few.codes))
        return (Linear(scheme, rows, columns, backend.pack(matrix), None),)

    def layer(parts: list[Part]) -> LayerWeights:
        matrices = [part for part in parts if isinstance(part, MatrixPart)]
        return LayerWeights(
            {part.role: linear(part.rows, part.columns, decision.scheme) for part in matrices},
            {part.role: norm for part in parts if isinstance(part, NormPart)},
        )

    norm = Norm(backend.upload(torch.ones(spec.hidden_size).numpy()))
    layers, outer = dict(enumerate(map(layer, spec.layer_parts))), layer(spec.outer_parts)
    embedding = torch.randn(spec.vocab_size, spec.hidden_size, generator=generator, device=device).half().cpu()
    outer.linears["head"] = linear(spec.vocab_size, spec.hidden_size, decision.head)
    weights = Weights(Stage.whole(spec), {"embedding": backend.keep_table(embedding)}, layers, outer)
    return compile_model(
        bind_to_new_state(spec, weights, backend, limits, decision.cache), decision, backend, limits, 1
    )
