"""The decoder's `Ops`, writing instructions down in place of running them."""

from dataclasses import replace

import torch

from llama_wizard.providers.reference.kernels.cpu import library, matrices
from llama_wizard.providers.reference.kernels.cpu.program import Instruction, Value, matmul
from llama_wizard.providers.reference.kernels.interface import Model
from llama_wizard.providers.reference.model.decoder import Attention, Exchange, Linear, Norm


class Recorder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.steps: list[Instruction] = []

    def _record(self, step: Instruction) -> Value:
        self.steps.append(step)
        return step.output

    def norm(self, x: Value, norm: Norm, residual: Value | None = None) -> Value:
        spec = self.model.spec
        part = {
            "weight": norm.weight,
            "bias": norm.bias,
            "width": x.width,
            "epsilon": spec.norm_epsilon,
            "centred": spec.norm == "layer",
        }
        return self._record(Instruction("norm", x, replace(x), {"norm": part}, residual=residual))

    def linear(self, x: Value, layer: Linear, residual: Value | None = None) -> Value:
        return self._record(matmul(x, layer, residual))

    def join(self, left: Value, right: Value) -> Value:
        return self._record(Instruction("join", left, replace(left, width=left.width + right.width), other=right))

    def activate(self, x: Value) -> Value:
        spec = self.model.spec
        part = {"function": library.ACTIVATIONS.index(spec.activation)}
        return self._record(Instruction("activate", x, replace(x, width=spec.intermediate_size), {"activate": part}))

    def attend(self, qkv: Value, attention: Attention) -> Value:
        model, spec = self.model, self.model.spec
        part = {
            "format": matrices.FORMATS.index(model.cache.format),
            "keys": model.cache.keys[attention.index].view(torch.uint8),
            "values": model.cache.values[attention.index].view(torch.uint8),
            "cos": attention.cos,
            "sin": attention.sin,
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "rotary_dim": 2 * attention.cos.shape[1],
            "value_column": (spec.heads + spec.kv_heads) * spec.head_dim,
            "window": attention.window or 0,
            "score_scale": attention.scale,
            "epsilon": spec.norm_epsilon,
            "query_norm": attention.query_norm.weight if attention.query_norm else None,
            "key_norm": attention.key_norm.weight if attention.key_norm else None,
        }
        if model.cache.format == "e4m3":
            part |= {"key_scales": attention.key_scales, "value_scales": attention.value_scales}
        return self._record(Instruction("attend", qkv, Value(spec.heads * spec.head_dim), {"attention": part}))

    def select(self, x: Value) -> Value:
        return self._record(Instruction("select", x, Value(x.width, selected=True)))

    def exchange(self, x: Value, exchange: Exchange, residual: Value | None = None) -> Value:
        result = replace(x, width=exchange.width)
        return self._record(Instruction("collective", x, result, residual=residual, collective=exchange))
