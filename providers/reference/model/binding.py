"""A stage of a model, ready to compile: each layer's weights bound to its state and to its position tables."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.mixers import AttentionSpec, DeltaNetSpec, QueryGrowth
from llama_wizard.architecture.rope import Rope
from llama_wizard.architecture.spec import LayerSpec
from llama_wizard.providers.reference.model.operations import Attention, Convolution, DeltaRule, Experts
from llama_wizard.providers.reference.model.rope import Floats, query_scales, rotary_tables
from llama_wizard.providers.reference.model.storage import Storage
from llama_wizard.providers.reference.model.weights import Array, LayerWeights, Weights


@dataclass(frozen=True)
class Layer:
    """One layer, with what the operations of its kind of mixer and feed-forward are given."""

    index: int
    spec: LayerSpec
    weights: LayerWeights
    attention: Attention | None = None
    convolution: Convolution | None = None
    delta_rule: DeltaRule | None = None
    experts: Experts | None = None
    output_scale: float = 1.0


@dataclass(frozen=True)
class Model:
    """What a back end compiles: the layers of `weights.stage`."""

    spec: ModelSpec
    weights: Weights
    storage: Storage
    layers: list[Layer]


def experts_of(layer: LayerSpec, weights: LayerWeights) -> Experts:
    assert layer.experts is not None
    return Experts(
        spec=layer.experts,
        up=weights.linears["experts_up"][0],
        down=weights.linears["experts_down"][0],
        choice_bias=weights.vectors.get("choice_bias"),
        scales=weights.vectors.get("expert_scales"),
    )


def bind(spec: ModelSpec, weights: Weights, storage: Storage, length: int, upload: Callable[[Floats], Array]) -> Model:
    """`length` is the most positions that will be run, and `upload` gives an array to the back end."""

    @functools.cache
    def rotary(rope: Rope) -> list[Array]:
        return [upload(table) for table in rotary_tables(rope, length)]

    @functools.cache
    def growth(settings: QueryGrowth) -> Array:
        return upload(query_scales(settings, length))

    def attention(index: int, mixer: AttentionSpec) -> Attention:
        own, source = weights.layers[index], index if mixer.kv_source is None else mixer.kv_source
        if source not in weights.layers:
            raise ValueError(f"Layer {index} reads the KV cache of layer {source}, so one stage must hold both.")
        scales = weights.layers[source].vectors if storage.format == "e4m3" else {}
        cos, sin = rotary(mixer.rope)
        return Attention(
            spec=mixer,
            format=storage.format,
            **storage.layers[source],
            cos=cos,
            sin=sin,
            epsilon=spec.norm_epsilon,
            **{role: own.norms[role].weight for role in ("query_norm", "key_norm") if role in own.norms},
            value_norm=upload(np.ones(mixer.head_dim, np.float32)) if mixer.norms_values else None,
            key_scales=scales.get("key_scales"),
            value_scales=scales.get("value_scales"),
            query_scales=growth(mixer.query_growth) if mixer.query_growth else None,
            sinks=own.vectors.get("sinks"),
        )

    def layer(index: int) -> Layer:
        described, own, state = spec.layers[index], weights.layers[index], storage.layers[index]
        mixer, vectors = described.mixer, own.vectors
        convolution = delta_rule = experts = None
        if not isinstance(mixer, AttentionSpec):
            convolution = Convolution(
                taps=vectors["taps"],
                bias=vectors.get("taps_bias"),
                activation="silu" if isinstance(mixer, DeltaNetSpec) else "identity",
                history=state["history"],
            )
        if isinstance(mixer, DeltaNetSpec):
            delta_rule = DeltaRule(
                spec=mixer, decay_log=vectors["decay_log"], decay_bias=vectors["decay_bias"], matrices=state["matrices"]
            )
        if described.experts and not own.host_experts:
            experts = experts_of(described, own)
        return Layer(
            index,
            described,
            own,
            attention=attention(index, mixer) if isinstance(mixer, AttentionSpec) else None,
            convolution=convolution,
            delta_rule=delta_rule,
            experts=experts,
            output_scale=float(vectors["output_scale"][0]) if described.output_scale else 1.0,
        )

    return Model(spec, weights, storage, [layer(index) for index in weights.stage.layers])
