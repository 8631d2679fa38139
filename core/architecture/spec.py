"""An architecture as data: all that the one decoder and its loader need to know."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

from llama_wizard.architecture.feed_forward import Activation, ExpertsSpec, MlpSpec
from llama_wizard.architecture.mixers import AttentionSpec, Mixer
from llama_wizard.architecture.parts import ExpertsPart, MatrixPart, NormPart, Part, VectorPart, single
from llama_wizard.architecture.rope import LongScaling


@dataclass(frozen=True, kw_only=True)
class LayerNorms:
    """The modules that norm a layer's residual stream, by where they stand. The defaults are Llama's."""

    mixer_input: str = "input_layernorm"
    feed_forward_input: str = "post_attention_layernorm"
    # On each branch's result, before it joins the residual stream.
    mixer_result: str | None = None
    feed_forward_result: str | None = None
    # Gemma 4 norms its dense MLP and its experts apart.
    mlp_result: str | None = None
    experts_input: str | None = None
    experts_result: str | None = None


@dataclass(frozen=True)
class LayerInputs:
    """Gemma 4's per-layer embeddings: each layer ends by mixing in a second, narrow embedding of the token."""

    width: int
    activation: Activation


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One layer, with its own sizes. If it has both an MLP and experts, their results are added."""

    mixer: Mixer
    mlp: MlpSpec | None = None
    experts: ExpertsSpec | None = None
    norms: LayerNorms = LayerNorms()
    parallel_residual: bool = False  # the feed-forward reads the layer's input, not the mixer's result
    branch_scale: float = 1.0  # multiplies each branch's result
    router_norm: str | None = None  # the weight of a norm of the router's own, which is divided by the root of its size
    inputs: LayerInputs | None = None
    output_scale: str | None = None  # a tensor of one number, which multiplies the layer's whole output

    def parts(self, hidden: int) -> list[Part]:
        parts = [part for each in (self.mixer, self.mlp, self.experts) if each for part in each.parts(hidden)]
        for role in (field.name for field in fields(self.norms)):
            if module := getattr(self.norms, role):
                parts.append(NormPart(role, f"{module}.weight", hidden))
        if self.router_norm:
            parts.append(NormPart("router_input", self.router_norm, hidden, factor=hidden**-0.5))
        if self.inputs:
            parts.append(single("input_gate", "per_layer_input_gate", self.inputs.width, hidden))
            parts.append(single("input_projection", "per_layer_projection", hidden, self.inputs.width))
            parts.append(NormPart("input_result", "post_per_layer_input_norm.weight", hidden))
        if self.output_scale:
            parts.append(VectorPart("output_scale", self.output_scale, (1,)))
        return parts


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """The names in a checkpoint of what lies outside the layers. The defaults are Llama's."""

    heads: tuple[str, ...] = ("lm_head",)  # spellings of the output head
    unused: tuple[str, ...] = ()  # prefixes of the parts that text never passes through
    roots: tuple[str, ...] = ("model.", "")  # spellings of the prefix of the rest
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    layer: str = "layers"
    layer_embedding: str = "embed_tokens_per_layer"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A causal language model: an embedding, layers, a norm and an output head."""

    family: str  # how transformers' class names begin
    names: TensorNames = TensorNames()
    vocab_size: int
    hidden_size: int
    context: int
    layers: tuple[LayerSpec, ...]
    norm_epsilon: float
    norm: Literal["rms", "layer"] = "rms"
    norms_from_zero: bool = False  # a norm's weight is stored less one
    head_bias: bool = False
    tied_head: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # if set, logits become tanh(x / cap) * cap
    needs_fp16_keys: bool = False  # its keys are large and alike, so bf16 or fp8 rounds their differences away
    is_multimodal: bool = False  # the checkpoint also has an image or audio tower, which is not loaded
    fallback: str | None = None  # why transformers must run it. The sizes are then guesses, and the rest is unused.

    @cached_property
    def layer_parts(self) -> list[list[Part]]:
        distinct = {layer: layer.parts(self.hidden_size) for layer in set(self.layers)}
        return [distinct[layer] for layer in self.layers]

    @property
    def layer_inputs_width(self) -> int:
        """Of the per-layer embeddings of all the layers together."""
        return sum(layer.inputs.width for layer in self.layers if layer.inputs)

    @property
    def outer_parts(self) -> list[Part]:
        """Those outside the layers, but for the embeddings and the head. Their names are relative to the root."""
        parts: list[Part] = [NormPart("final", f"{self.names.final_norm}.weight", self.hidden_size)]
        if inputs := self.layers[0].inputs:
            parts.append(single("inputs", "per_layer_model_projection", self.layer_inputs_width, self.hidden_size))
            parts.append(NormPart("inputs_norm", "per_layer_projection_norm.weight", inputs.width))
        return parts

    @cached_property
    def products(self) -> list[tuple[int, MatrixPart | ExpertsPart]]:
        """Every matrix product but the head, with the number of its layer. Those outside the layers count as 0."""
        numbered = [(0, self.outer_parts), *enumerate(self.layer_parts)]
        return [(at, part) for at, parts in numbered for part in parts if isinstance(part, MatrixPart | ExpertsPart)]

    @cached_property
    def attentions(self) -> list[AttentionSpec]:
        """The distinct kinds of attention layer, in order of first use."""
        return list(dict.fromkeys(layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)))

    @property
    def short_context(self) -> int:
        """The longest text that is rotated as in training. With LongRoPE, a longer one changes every position."""
        scalings = [attention.rope.scaling for attention in self.attentions]
        return min([self.context, *(each.original_context for each in scalings if isinstance(each, LongScaling))])
