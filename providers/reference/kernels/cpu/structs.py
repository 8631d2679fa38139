"""Mirrors of the structs and numbers in csrc/kernels.h."""

import ctypes
from ctypes import c_double, c_int64, c_void_p

from llama_wizard.providers.reference.kernels.cpu.matrices import PackedMatrix

KINDS = (
    "matmul",
    "norm",
    "activate",
    "attend",
    "select",
    "join",
    "columns",
    "gate",
    "scale",
    "convolve",
    "delta_rule",
    "experts",
)
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity", "clamped_swiglu")


class NormPart(ctypes.Structure):
    _fields_ = (
        ("weight", c_void_p),
        ("bias", c_void_p),
        ("width", c_int64),
        ("centred", c_int64),
        ("epsilon", c_double),
    )


class ActivatePart(ctypes.Structure):
    _fields_ = (("function", c_int64), ("limit", c_double))


class AttentionPart(ctypes.Structure):
    _fields_ = (
        ("format", c_int64),
        ("keys", c_void_p),
        ("values", c_void_p),
        ("cos", c_void_p),
        ("sin", c_void_p),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("head_dim", c_int64),
        ("rotary_dim", c_int64),
        ("value_column", c_int64),
        ("reads_only", c_int64),
        ("window", c_int64),
        ("score_scale", c_double),
        ("epsilon", c_double),
        ("query_norm", c_void_p),
        ("key_norm", c_void_p),
        ("value_norm", c_void_p),
        ("key_scales", c_void_p),
        ("value_scales", c_void_p),
        ("query_scales", c_void_p),
        ("sinks", c_void_p),
    )


class ScalePart(ctypes.Structure):
    _fields_ = (("factor", c_double), ("cap", c_double))


class ConvolutionPart(ctypes.Structure):
    _fields_ = (
        ("taps", c_void_p),
        ("bias", c_void_p),
        ("history", c_void_p),
        ("length", c_int64),
        ("activate", ActivatePart),
    )


class DeltaRulePart(ctypes.Structure):
    _fields_ = (
        ("decay_log", c_void_p),
        ("decay_bias", c_void_p),
        ("matrices", c_void_p),
        ("key_heads", c_int64),
        ("value_heads", c_int64),
        ("key_dim", c_int64),
        ("value_dim", c_int64),
    )


class ExpertsPart(ctypes.Structure):
    _fields_ = (
        ("up", PackedMatrix),
        ("down", PackedMatrix),
        ("activate", ActivatePart),
        ("active", c_int64),
        ("width", c_int64),
        ("sigmoid", c_int64),
        ("normalizes", c_int64),
        ("sum_epsilon", c_double),
        ("routed_scale", c_double),
        ("choice_bias", c_void_p),
        ("scales", c_void_p),
    )


class _Parts(ctypes.Union):
    _fields_ = (
        ("matrix", PackedMatrix),
        ("norm", NormPart),
        ("activate", ActivatePart),
        ("attention", AttentionPart),
        ("scale", ScalePart),
        ("first_column", c_int64),
        ("convolution", ConvolutionPart),
        ("delta_rule", DeltaRulePart),
        ("experts", ExpertsPart),
    )


class Op(ctypes.Structure):
    _anonymous_ = ("part",)
    _fields_ = (
        ("kind", c_int64),
        ("selected", c_int64),
        ("input", c_void_p),
        ("other", c_void_p),
        ("residual", c_void_p),
        ("output", c_void_p),
        ("in_width", c_int64),
        ("other_width", c_int64),
        ("out_width", c_int64),
        ("part", _Parts),
    )


class BatchView(ctypes.Structure):
    _fields_ = (
        ("tokens", c_int64),
        ("outputs", c_int64),
        ("sequences", c_int64),
        ("table_width", c_int64),
        ("positions", c_void_p),
        ("slots", c_void_p),
        ("starts", c_void_p),
        ("tables", c_void_p),
        ("output_rows", c_void_p),
        ("window_slots", c_void_p),
        ("window_tables", c_void_p),
        ("state_slots", c_void_p),
        ("write_starts", c_void_p),
        ("writes", c_void_p),
    )


MIRRORS = {
    "lw_op": Op,
    "lw_batch": BatchView,
    "lw_matrix": PackedMatrix,
    "lw_norm": NormPart,
    "lw_activate": ActivatePart,
    "lw_attention": AttentionPart,
    "lw_scale": ScalePart,
    "lw_convolution": ConvolutionPart,
    "lw_delta_rule": DeltaRulePart,
    "lw_experts": ExpertsPart,
}
