"""The schemes that a quantized checkpoint's matrices will be held in, judged from its config alone.

This is for planning without the tensors' headers. Where those are known, they decide.
"""

from collections import Counter

from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.parts import ExpertsPart, MatrixPart, Module
from llama_wizard.checkpoint.quantization import QuantizationConfig
from llama_wizard.inventory.experts import USUAL_MODULES
from llama_wizard.schemes import DEFAULT_INT8, Scheme


def _experts_scheme(quantization: QuantizationConfig, spec: ModelSpec, part: ExpertsPart, layer: int) -> Scheme | None:
    experts = spec.layers[layer].experts
    assert experts is not None
    place = 0 if part.matrices == 2 else -1
    names = [f"{experts.module}.0.{each[place]}" for each in (experts.each, USUAL_MODULES)]
    names += [each[place].removesuffix(".weight") for each in experts.fused]
    spellings = [f"{root}{spec.names.layer}.{layer}.{name}" for root in spec.names.roots for name in names]
    scheme = quantization.coverage.scheme_of(spellings)
    return DEFAULT_INT8 if scheme and scheme.granularity == "group" and quantization.activation_order else scheme


def declared_scheme(
    quantization: QuantizationConfig,
    spec: ModelSpec,
    part: MatrixPart | ExpertsPart,
    layer: int,
    module: Module | None = None,
) -> Scheme | None:
    """For one module of a part, or for its experts. None if it is stored plain."""
    if not quantization.coverage.rules:
        return None
    if isinstance(part, ExpertsPart):
        return _experts_scheme(quantization, spec, part, layer)
    if part.is_sensitive:  # a router is seldom a linear layer to exporters, so their lists leave it out
        return None
    prefix = "" if part in spec.outer_parts else f"{spec.names.layer}.{layer}."
    name = (module or part.modules[0]).name
    return quantization.coverage.scheme_of([f"{root}{prefix}{name}" for root in spec.names.roots])


def declared_head(quantization: QuantizationConfig, spec: ModelSpec) -> Scheme | None:
    return None if spec.tied_head else quantization.coverage.scheme_of(list(spec.names.heads), is_head=True)


def declared_main(quantization: QuantizationConfig, spec: ModelSpec) -> Scheme | None:
    """The scheme of most of the quantized weights, if there are any."""
    weights: Counter[Scheme | None] = Counter()
    for layer, part in spec.products:
        if isinstance(part, ExpertsPart):
            count = part.count * part.matrices * part.rows * part.columns
            weights[declared_scheme(quantization, spec, part, layer)] += count
        else:
            for module in part.modules:
                weights[declared_scheme(quantization, spec, part, layer, module)] += module.rows * part.columns
    return next((scheme for scheme, _ in weights.most_common() if scheme), None)
