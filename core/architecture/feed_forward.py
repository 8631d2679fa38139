"""The part of a layer that takes each token alone: an MLP, experts, or both. Names are relative to the layer."""

from dataclasses import dataclass
from typing import Literal

from llama_wizard.architecture.parts import ExpertsPart, MatrixPart, Module, Part, VectorPart, single

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity", "clamped_swiglu"]


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """A dense MLP. Beside experts, it is the shared expert."""

    width: int
    activation: Activation = "silu"
    gated: bool = True
    has_bias: bool = False

    module: str = "mlp"
    up: tuple[str, ...] = ("gate_proj", "up_proj")  # the gate first, or one module that holds both in that order
    down: str = "down_proj"
    result_gate: str | None = None  # a linear layer of one row, whose sigmoid multiplies the result

    def parts(self, hidden: int) -> list[Part]:
        rows = (2 if self.gated else 1) * self.width // len(self.up)
        modules = tuple(Module(f"{self.module}.{name}", rows) for name in self.up)
        parts: list[Part] = [
            MatrixPart("up", modules, hidden, self.has_bias),
            single("down", f"{self.module}.{self.down}", hidden, self.width, self.has_bias),
        ]
        if self.result_gate:
            parts.append(MatrixPart("mlp_gate", (Module(self.result_gate, 1),), hidden, is_sensitive=True))
        return parts


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of gated MLPs, of which a router picks `active` for each token."""

    count: int
    active: int
    width: int
    activation: Activation = "silu"
    limit: float = 0.0  # of "clamped_swiglu"
    has_bias: bool = False  # the router's and the experts'
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalizes: bool = True  # the chosen experts' weights are divided by their sum,
    sum_epsilon: float = 0.0  # plus this,
    routed_scale: float = 1.0  # and multiplied by this

    router: str = "mlp.gate"
    choice_bias: str | None = None  # added to the scores when choosing experts, but not to their weights
    expert_scales: str | None = None  # a factor on each expert's weight
    # A checkpoint has either a module for each expert, or two tensors of three dimensions.
    module: str = "mlp.experts"
    each: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # within `module`.N
    fused: tuple[tuple[str, str], ...] = (("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),)  # their spellings
    renamed: tuple[str, str] | None = None  # `router` and `module` as transformers 5 calls them, if it differs
    fused_interleaved: bool = False  # the gate's outputs and the up projection's alternate

    def parts(self, hidden: int) -> list[Part]:
        parts: list[Part] = [
            MatrixPart("router", (Module(self.router, self.count),), hidden, self.has_bias, is_sensitive=True),
            ExpertsPart("experts_up", self.count, self.active, 2, self.width, hidden, self.has_bias),
            ExpertsPart("experts_down", self.count, self.active, 1, hidden, self.width, self.has_bias),
        ]
        vectors = {"choice_bias": self.choice_bias, "expert_scales": self.expert_scales}
        return parts + [VectorPart(role, name, (self.count,)) for role, name in vectors.items() if name]
