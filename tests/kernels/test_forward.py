"""Every instruction set's operations, against the plain torch path."""

from dataclasses import replace

import pytest
import torch

from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.architecture.mixers import AttentionSpec, DeltaNetSpec, ShortConvSpec
from llama_wizard.architecture.rope import Rope
from llama_wizard.providers.reference.kernels.cpu.backend import NativeBackend
from llama_wizard.providers.reference.kernels.cpu.program import Program, Value
from llama_wizard.providers.reference.kernels.cpu.recorder import Recorder
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.kernels.torch_ops import TorchOps
from llama_wizard.providers.reference.model.batch import Batch, Span, StateWrite
from llama_wizard.providers.reference.model.matrix import quantize
from llama_wizard.providers.reference.model.operations import Convolution, DeltaRule, Experts
from llama_wizard.providers.reference.model.weights import Linear, Norm
from llama_wizard.schemes import Scheme
from support.engine import FP32, SIXTEEN_BIT, load, logits_of, mean_kl, random_tokens
from support.ggml import random_ggml_matrix
from support.layers import attention_for, state_for


class BothPaths:
    """One operation in C and in torch. `make` builds what it is given, once for each back end."""

    def __init__(self, isa, make=lambda backend: None):
        self.isa, self.backend = isa, TorchBackend("cpu")
        self.native, self.plain = make(NativeBackend(isa, 2)), make(self.backend)

    def run(self, operation, x, spans=None):
        batch = Batch(spans or [Span([0] * len(x), 0, [0, 1], 0)])
        recorder, given = Recorder(None), Value(x.shape[1])
        operation(recorder, given, self.native)
        program = Program(recorder.steps, len(x))
        program.buffers[given][:] = x.numpy()
        program.run(self.isa, 2, batch)
        return torch.tensor(program.output), operation(
            TorchOps("cpu", self.backend.multiply, None, batch), x, self.plain
        )


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("centred", [False, True])
def test_norm(isa, centred):
    for width, pieces in [(3, 1), (147, 1), (4096, 1), (22, 5)]:
        norm = Norm(torch.randn(width), torch.randn(width) if centred else None, centred=centred)
        x = torch.randn(5, width * pieces) * torch.tensor([[1], [1e-3], [300], [0], [1]]) + torch.eye(5, 1).flip(0) * 9
        results = BothPaths(isa).run(lambda ops, x, _, norm=norm: ops.norm(x, norm), x)
        torch.testing.assert_close(*results, atol=5e-5, rtol=1e-5)


def test_residuals_joins_columns_gates_and_scales(isa):
    def operations(ops, x, _):
        gated = ops.gate(ops.columns(x, 3, 2100), ops.columns(x, 2200, 2100), "sigmoid")
        by_row = ops.gate(gated, ops.columns(x, 7, 1), "identity")
        capped = ops.scale(ops.scale(by_row, 0.3, residual=gated), 9, cap=4)
        return ops.join(capped, ops.norm(x, norm, residual=x))

    norm = Norm(torch.randn(4300))
    torch.testing.assert_close(*BothPaths(isa).run(operations, torch.randn(5, 4300)), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(isa, function, gated):
    x = torch.randn(5, 4099 * (1 + gated)) * 3
    x[0, :6] = torch.tensor([0, 100, -100, 1e6, -1e6, 1e-30])
    results = BothPaths(isa).run(lambda ops, x, _: ops.activate(x, function, gated), x)
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


def attention_paths(isa, cache_format, vectors=(), **settings):
    spec = AttentionSpec(**{"rope": Rope(settings["head_dim"], 10000), **settings})
    return BothPaths(isa, lambda backend: attention_for(backend, spec, cache_format, vectors))


def attend(ops, x, attention):
    return ops.attend(x, attention)


def assert_attention_agrees(paths, operation=attend):
    spec, tables = paths.plain.spec, ([7, 2, 9, 0], [4, 11], [5, 1])
    for starts, counts in [((0, 0, 0), (70, 31, 1)), ((70, 31, 1), (27, 1, 40))]:
        spans = [
            Span([0] * count, start, table, 0, window_blocks=table[::-1])
            for start, count, table in zip(starts, counts, tables, strict=True)
        ]
        ours, expected = paths.run(operation, torch.randn(sum(counts), spec.value_column + spec.kv_width), spans)
        # A rotated key that lands on a rounding boundary may go either way.
        torch.testing.assert_close(ours, expected, atol=1e-5 if paths.plain.format == "fp32" else 5e-3, rtol=0)
        assert (ours - expected).abs().mean() < 1e-5


@pytest.mark.parametrize("cache_format", ["fp32", "fp16", "bf16", "e4m3"])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "rotary"), [(3, 3, 64, 64), (10, 2, 22, 8), (16, 1, 80, 20)])
def test_paged_attention_over_a_ragged_batch(isa, cache_format, heads, kv_heads, head_dim, rotary):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    assert_attention_agrees(attention_paths(isa, cache_format, **sizes, rope=Rope(rotary, 10000)))


@pytest.mark.parametrize(("cache_format", "window"), [("fp32", 1), ("fp32", 20), ("fp16", 64), ("e4m3", 33)])
def test_attention_with_a_window_norms_and_cache_scales(isa, cache_format, window):
    vectors = {"query_norm": torch.randn(22), "key_norm": torch.randn(22)}
    if cache_format == "e4m3":
        vectors |= {"key_scales": torch.tensor([0.011, 0.3]), "value_scales": torch.tensor([0.07, 0.005])}
    sizes = {"heads": 4, "kv_heads": 2, "head_dim": 22}
    assert_attention_agrees(attention_paths(isa, cache_format, vectors, **sizes, window=window, score_scale=0.3))


def test_attention_with_sinks_values_from_keys_and_a_second_layer_on_the_same_cache(isa):
    def two_layers(ops, x, attention):
        return ops.attend(ops.attend(x, attention), replace(attention, spec=replace(attention.spec, kv_source=0)))

    vectors = {"sinks": 3 * torch.randn(4), "value_norm": torch.randn(22), "query_scales": 0.5 + torch.rand(128)}
    paths = attention_paths(isa, "fp32", vectors, heads=4, kv_heads=2, head_dim=22, values_from_keys=True)
    assert_attention_agrees(paths, two_layers)


@pytest.mark.parametrize("cache_format", ["fp16", "bf16", "e4m3"])
def test_the_cache_rounds_and_saturates_as_torch_does(isa, cache_format):
    paths = attention_paths(isa, cache_format, heads=1, kv_heads=1, head_dim=256)
    qkv = torch.zeros(64, 768)
    qkv[:, 512:] = torch.randn(64, 256) * 2.0 ** torch.randint(-28, 20, (64, 256))
    qkv[:32] = qkv[:32].bfloat16()  # few enough bits to make ties
    ours, _ = paths.run(attend, qkv)
    assert torch.equal(torch.from_numpy(paths.native.values).view(paths.plain.values.dtype), paths.plain.values)
    assert ours.isfinite().all()


def recurrent_span(count, slot, *writes):
    return Span([0] * count, 0, [0, 1], 0, state_slot=slot, state_writes=tuple(StateWrite(*each) for each in writes))


# A prompt with a snapshot, drafts that overwrite their own slot first, a resumed snapshot, and a span with no write.
RECURRENT_STEPS = [
    [recurrent_span(21, None, (2, 5), (21, 0)), recurrent_span(1, None, (1, 1))],
    [recurrent_span(3, 0, (1, 0), (2, 2), (3, 3)), recurrent_span(4, 5, (4, 4)), recurrent_span(2, 1)],
    [recurrent_span(2, slot, (2, slot)) for slot in range(6)],
]


def assert_recurrence_agrees(paths, operation, width):
    for spans in RECURRENT_STEPS:
        x = torch.randn(sum(len(span.tokens) for span in spans), width)
        torch.testing.assert_close(*paths.run(operation, x, spans), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("taps", "activation"), [(4, "silu"), (3, "identity"), (1, "identity")])
def test_a_convolution_carries_its_inputs_through_slots(isa, taps, activation):
    weights, bias, spec = torch.randn(taps, 531), torch.randn(531), ShortConvSpec(channels=531, taps=taps)
    paths = BothPaths(
        isa, lambda backend: Convolution(taps=weights, bias=bias, activation=activation, **state_for(backend, spec))
    )
    assert_recurrence_agrees(paths, lambda ops, x, convolution: ops.convolve(x, convolution), 531)


@pytest.mark.parametrize(("key_dim", "value_dim"), [(10, 43), (128, 64)])
def test_the_delta_rule_carries_its_state_through_slots(isa, key_dim, value_dim):
    def recur(ops, x, rule):
        return ops.delta_rule(ops.columns(x, 0, spec.channels), ops.columns(x, spec.channels, 8), rule)

    spec = DeltaNetSpec(key_heads=2, value_heads=4, key_dim=key_dim, value_dim=value_dim, taps=4)
    decays = {"decay_log": torch.tensor([-4, -1, 0, 5.0]), "decay_bias": torch.tensor([0, -2, 1, 25.0])}
    paths = BothPaths(
        isa, lambda backend: DeltaRule(spec=spec, matrices=state_for(backend, spec)["matrices"], **decays)
    )
    assert_recurrence_agrees(paths, recur, spec.channels + 8)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"normalizes": False, "activation": "gelu_tanh"},
        {"activation": "clamped_swiglu", "limit": 0.7, "has_bias": True},
        {
            "scoring": "sigmoid",
            "choice_bias": "bias",
            "routed_scale": 1.5,
            "sum_epsilon": 0.1,
            "expert_scales": "scales",
        },
    ],
)
def test_experts_match_whatever_the_batch(isa, settings):
    def linear(backend, matrix, bias):
        rows, columns = matrix.codes.shape
        return Linear(matrix.scheme, rows, columns, backend.pack(matrix), bias if spec.has_bias else None)

    def mixture(ops, x, experts):
        rows = ops.columns(x, 0, 70)
        return ops.experts(rows, ops.columns(x, 70, 7), experts, residual=rows)

    spec = ExpertsSpec(count=7, active=3, width=40, **settings)
    stacks = [
        (quantize(torch.randn(rows, columns) / 8, Scheme("fp16")), torch.randn(rows))
        for rows, columns in [(7 * 128, 70), (7 * 96, 40)]
    ]
    vectors = {"choice_bias": torch.randn(7), "scales": torch.rand(7)} if spec.choice_bias else {}
    paths = BothPaths(
        isa,
        lambda backend: Experts(spec=spec, up=linear(backend, *stacks[0]), down=linear(backend, *stacks[1]), **vectors),
    )
    x = torch.randn(37, 77)
    ours, expected = paths.run(mixture, x)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(paths.run(mixture, x[20:21])[0], ours[20:21])
    x[0, 70:] = torch.nan
    assert torch.equal(paths.run(mixture, x)[0][1:], ours[1:])


def test_experts_in_superblocks_match_whatever_the_batch(isa):
    def experts(backend):
        stacks = random_ggml_matrix("Q4_K", 3 * 512, 256), random_ggml_matrix("Q6_K", 3 * 256, 256)
        up, down = (Linear(each.scheme, *each.codes.shape, backend.pack(each), None) for each in stacks)
        return Experts(spec=ExpertsSpec(count=3, active=2, width=256), up=up, down=down)

    def mixture(ops, x, experts):
        return ops.experts(ops.columns(x, 0, 256), ops.columns(x, 256, 3), experts)

    paths, x = BothPaths(isa, experts), torch.randn(4, 259)
    ours, expected = paths.run(mixture, x)
    assert ((ours - expected).norm(dim=1) < 0.04 * expected.norm(dim=1)).all()
    assert torch.equal(paths.run(mixture, x[2:3])[0], ours[2:3])


@pytest.mark.parametrize("family", ["tiny_llama", "tiny_neox"])
def test_a_whole_model_matches_the_torch_path_however_it_is_chunked(isa, family, request):
    folder, tokens = request.getfixturevalue(family), random_tokens(45)
    forward = load(folder, SIXTEEN_BIT[0]).forward
    whole = logits_of(forward, tokens)
    assert mean_kl(logits_of(load(folder, FP32).forward, tokens), whole) < 1e-4
    assert torch.equal(logits_of(forward, tokens, chunk=11), whole)
