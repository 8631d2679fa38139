"""The decoder's `Ops`, writing instructions down in place of running them."""

from dataclasses import replace

from llama_wizard.architecture.feed_forward import Activation
from llama_wizard.providers.reference.kernels.cpu import matrices, structs
from llama_wizard.providers.reference.kernels.cpu.program import Instruction, Value, matmul, matrix_fields
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.operations import Attention, Convolution, DeltaRule, Experts
from llama_wizard.providers.reference.model.weights import Array, Collective, Linear, Norm


def _function(name: Activation, limit: float = 0) -> dict[str, float]:
    return {"function": structs.ACTIVATIONS.index(name), "limit": limit}


def mix(x: Value, scores: Value, experts: Experts, residual: Value | None = None) -> Instruction:
    spec = experts.spec
    part = {
        "up": matrix_fields(experts.up),
        "down": matrix_fields(experts.down),
        "activate": _function(spec.activation, spec.limit),
        "active": spec.active,
        "width": spec.width,
        "sigmoid": spec.scoring == "sigmoid",
        "normalizes": spec.normalizes,
        "sum_epsilon": spec.sum_epsilon,
        "routed_scale": spec.routed_scale,
        "choice_bias": experts.choice_bias,
        "scales": experts.scales,
    }
    return Instruction("experts", x, replace(x), {"experts": part}, other=scores, residual=residual)


class Recorder:
    """Each method returns a new `Value`, which stands for the rows that its instruction will write."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.steps: list[Instruction] = []
        self.lookups: list[tuple[Value, Array, float]] = []  # what the caller must fill in: a table's rows, scaled

    def _record(self, step: Instruction) -> Value:
        self.steps.append(step)
        return step.output

    def embed(self, table: str, factor: float) -> Value:
        rows = self._model.weights.tables[table]
        value = Value(rows.shape[1])
        self.lookups.append((value, rows, factor))
        return value

    def norm(self, x: Value, norm: Norm, residual: Value | None = None) -> Value:
        part = {**vars(norm), "width": len(norm.weight)}
        return self._record(Instruction("norm", x, replace(x), {"norm": part}, residual=residual))

    def linear(self, x: Value, layer: Linear, residual: Value | None = None) -> Value:
        return self._record(matmul(x, layer, residual))

    def activate(self, x: Value, function: Activation, gated: bool) -> Value:
        result = replace(x, width=x.width // 2 if gated else x.width)
        return self._record(Instruction("activate", x, result, {"activate": _function(function)}))

    def gate(self, x: Value, gate: Value, function: Activation) -> Value:
        return self._record(Instruction("gate", x, replace(x), {"activate": _function(function)}, other=gate))

    def scale(self, x: Value, factor: float, residual: Value | None = None, cap: float = 0) -> Value:
        part = {"factor": factor, "cap": cap}
        return self._record(Instruction("scale", x, replace(x), {"scale": part}, residual=residual))

    def join(self, left: Value, right: Value) -> Value:
        return self._record(Instruction("join", left, replace(left, width=left.width + right.width), other=right))

    def columns(self, x: Value, first: int, count: int) -> Value:
        return self._record(Instruction("columns", x, replace(x, width=count), {"first_column": first}))

    def attend(self, qkv: Value, attention: Attention) -> Value:
        spec = attention.spec
        part = {name: value for name, value in vars(attention).items() if name != "spec"} | {
            "format": matrices.FORMATS.index(attention.format),
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "rotary_dim": spec.rope.dimensions,
            "value_column": spec.value_column,
            "reads_only": spec.kv_source is not None,
            "window": spec.window or 0,
            "score_scale": spec.scale,
        }
        return self._record(Instruction("attend", qkv, Value(spec.query_width), {"attention": part}))

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        part = {
            "taps": convolution.taps,
            "bias": convolution.bias,
            "history": convolution.history,
            "length": len(convolution.taps),
            "activate": _function(convolution.activation),
        }
        return self._record(Instruction("convolve", x, replace(x), {"convolution": part}))

    def delta_rule(self, qkv: Value, rates: Value, rule: DeltaRule) -> Value:
        spec = rule.spec
        part = {
            "decay_log": rule.decay_log,
            "decay_bias": rule.decay_bias,
            "matrices": rule.matrices,
            "key_heads": spec.key_heads,
            "value_heads": spec.value_heads,
            "key_dim": spec.key_dim,
            "value_dim": spec.value_dim,
        }
        return self._record(Instruction("delta_rule", qkv, Value(spec.value_width), {"delta_rule": part}, other=rates))

    def experts(self, x: Value, scores: Value, experts: Experts, residual: Value | None = None) -> Value:
        return self._record(mix(x, scores, experts, residual))

    def select(self, x: Value) -> Value:
        return self._record(Instruction("select", x, Value(x.width, selected=True)))

    def communicate(self, x: Value, collective: Collective, residual: Value | None = None) -> Value:
        result = replace(x, width=collective.width)
        return self._record(Instruction("collective", x, result, residual=residual, collective=collective))
