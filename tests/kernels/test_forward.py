"""Every instruction set's norms, activations and attention, against the plain torch path."""

from dataclasses import replace

import pytest
import torch

from llama_wizard.architecture import Rope, read_spec
from llama_wizard.providers.reference.kernels.cpu.program import Program, Value
from llama_wizard.providers.reference.kernels.cpu.recorder import Recorder
from llama_wizard.providers.reference.kernels.interface import Model
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend, TorchOps
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.decoder import Attention, Norm
from llama_wizard.providers.reference.model.kv_cache import KVCache
from llama_wizard.providers.reference.model.rope import rotary_tables
from support.engine import FP32, SIXTEEN_BIT, load, logits_of, mean_kl, random_tokens

CPU = torch.device("cpu")


class BothPaths:
    """One operation in C and in torch, each with a cache of its own."""

    def __init__(self, isa, spec, cache_format="fp32"):
        self.isa = isa
        self.native, self.plain = (Model(spec, None, KVCache(spec, 12, cache_format, CPU)) for _ in range(2))
        self.attention = Attention(0, *rotary_tables(spec.rope, 128), spec.head_dim**-0.5)

    def run(self, operation, x, spans=None):
        batch = Batch(spans or [Span([0] * len(x), 0, [0, 1], 0)])
        recorder = Recorder(self.native)
        operation(recorder, Value(x.shape[1]))
        program = Program(recorder.steps, len(x))
        program.input[:] = x.numpy()
        program.run(self.isa, 2, batch)
        return torch.tensor(program.output), operation(TorchOps(TorchBackend(CPU), self.plain, batch), x)


@pytest.fixture
def spec(tiny_llama):
    torch.manual_seed(0)
    return replace(read_spec(tiny_llama, "tiny"), layers=1)


@pytest.mark.parametrize("kind", ["rms", "layer"])
def test_norm(isa, spec, kind):
    for width in (3, 147, 4096):
        norm = Norm(torch.randn(width), torch.randn(width) if kind == "layer" else None)
        x = torch.randn(5, width) * torch.tensor([[1], [1e-3], [300], [0], [1]]) + torch.eye(5, 1).flip(0) * 9
        paths = BothPaths(isa, replace(spec, norm=kind, hidden_size=width))
        torch.testing.assert_close(*paths.run(lambda ops, x, norm=norm: ops.norm(x, norm), x), atol=5e-5, rtol=1e-5)


def test_a_norm_with_a_residual_and_a_join(isa, spec):
    norm, paths = Norm(torch.randn(144), None), BothPaths(isa, replace(spec, gated=True, intermediate_size=72))
    results = paths.run(lambda ops, x: ops.join(ops.activate(x), ops.norm(x, norm, residual=x)), torch.randn(5, 144))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(isa, spec, activation, gated):
    x = torch.randn(5, 4099 * (1 + gated)) * 3
    x[0, :6] = torch.tensor([0, 100, -100, 1e6, -1e6, 1e-30])
    paths = BothPaths(isa, replace(spec, activation=activation, gated=gated, intermediate_size=4099))
    torch.testing.assert_close(*paths.run(lambda ops, x: ops.activate(x), x), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("cache_format", ["fp32", "fp16", "bf16", "e4m3"])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "rotary"), [(3, 3, 64, 64), (10, 2, 22, 8), (16, 1, 80, 20)])
def test_paged_attention_over_a_ragged_batch(isa, spec, cache_format, heads, kv_heads, head_dim, rotary):
    spec = replace(spec, heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=Rope(rotary, 10000))
    assert_attention_agrees(BothPaths(isa, spec, cache_format))


@pytest.mark.parametrize(("cache_format", "window"), [("fp32", 1), ("fp32", 20), ("fp16", 64), ("e4m3", 33)])
def test_attention_with_a_window_norms_and_cache_scales(isa, spec, cache_format, window):
    paths = BothPaths(isa, replace(spec, heads=4, kv_heads=2, head_dim=22, rope=Rope(22, 10000)), cache_format)
    query_norm, key_norm = (Norm(torch.randn(22), None) for _ in range(2))
    scales = {"key_scales": torch.tensor([0.011, 0.3]), "value_scales": torch.tensor([0.07, 0.005])}
    paths.attention = replace(
        paths.attention, window=window, scale=0.3, query_norm=query_norm, key_norm=key_norm, **scales
    )
    assert_attention_agrees(paths)


def assert_attention_agrees(paths):
    spec, tables = paths.plain.spec, ([7, 2, 9, 0], [4, 11], [5, 1])
    for starts, counts in [((0, 0, 0), (70, 31, 1)), ((70, 31, 1), (27, 1, 40))]:
        spans = [Span([0] * count, start, table, 0) for start, count, table in zip(starts, counts, tables, strict=True)]
        qkv = torch.randn(sum(counts), (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
        ours, expected = paths.run(lambda ops, x: ops.attend(x, paths.attention), qkv, spans)
        # A rotated key that lands on a rounding boundary may go either way.
        torch.testing.assert_close(ours, expected, atol=1e-5 if paths.plain.cache.format == "fp32" else 5e-3, rtol=0)
        assert (ours - expected).abs().mean() < 1e-5


@pytest.mark.parametrize("cache_format", ["fp16", "bf16", "e4m3"])
def test_the_cache_rounds_and_saturates_as_torch_does(isa, spec, cache_format):
    paths = BothPaths(isa, replace(spec, heads=1, kv_heads=1, head_dim=256), cache_format)
    qkv = torch.zeros(64, 768)
    qkv[:, 512:] = torch.randn(64, 256) * 2.0 ** torch.randint(-28, 20, (64, 256))
    qkv[:32] = qkv[:32].bfloat16()  # few enough bits to make ties
    ours, _ = paths.run(lambda ops, x: ops.attend(x, paths.attention), qkv)
    assert torch.equal(paths.native.cache.values, paths.plain.cache.values)
    assert ours.isfinite().all()


@pytest.mark.parametrize("family", ["tiny_llama", "tiny_neox"])
def test_a_whole_model_matches_the_torch_path_however_it_is_chunked(isa, family, request):
    folder, tokens = request.getfixturevalue(family), random_tokens(45)
    forward = load(folder, SIXTEEN_BIT[0]).forward
    whole = logits_of(forward, tokens)
    assert mean_kl(logits_of(load(folder, FP32).forward, tokens), whole) < 1e-4
    assert torch.equal(logits_of(forward, tokens, chunk=11), whole)
