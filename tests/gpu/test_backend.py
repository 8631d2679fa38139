"""The whole back end, from a checkpoint to tokens."""

import contextlib
import re
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton

from llama_wizard import gpu_kernels
from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.architecture.mixers import DeltaNetSpec
from llama_wizard.architecture.spec import LayerSpec
from llama_wizard.errors import MachineError
from llama_wizard.generation import Sampling
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.reference.kernels import choose
from llama_wizard.providers.reference.kernels.gpu import attention, experts, inputs, products, recurrent, sampling
from llama_wizard.providers.reference.kernels.gpu.backend import TritonBackend
from llama_wizard.providers.reference.kernels.gpu.tiles import Tile
from llama_wizard.providers.reference.kernels.gpu.tuning import Tuner
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.loading import gpu_report
from llama_wizard.providers.reference.loading.synthetic import decide_for, random_model
from llama_wizard.providers.reference.model.batch import Batch, Draw, Span
from llama_wizard.providers.reference.model.decision import Device, Settings
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import quantize
from llama_wizard.providers.reference.model.weights import Linear
from llama_wizard.schemes import DEFAULT_INT4, Scheme
from support.engine import (
    FP8,
    generated,
    load,
    logits_alone,
    logits_of,
    mean_kl,
    random_tokens,
    refuse_warning,
    run_on,
    run_to_end,
)
from support.gpu import T4, SimulatedCard
from support.models import save_tiny_model

LIMITS = Limits(96, 3, 66, 7)
SIZES = {"hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 2, "head_dim": 24}
TOKENS = random_tokens(70)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    def save(family, **settings):
        return save_tiny_model(tmp_path_factory.mktemp(family), family, **{**SIZES, **settings})

    return save


@pytest.fixture(scope="module")
def one_layer(small_model):
    return small_model("llama", num_hidden_layers=1, num_key_value_heads=1)


@pytest.fixture
def load_on(monkeypatch):
    def load_on(card, folder, scheme=FP8, warn=refuse_warning, limits=LIMITS, buckets=None, **settings):
        """With no card, plain torch in float32. The rest is fp16, which the interpreter can multiply.

        Capturing a graph runs the model twice, so a test may name the only `buckets` that it will replay.
        """
        if buckets:
            monkeypatch.setattr(gpu_kernels, "graph_buckets", lambda max_batch_size: buckets)
        backend = TritonBackend(card, torch.float16, warn) if card else TorchBackend(torch.device("cpu"))
        run_on(monkeypatch, backend, T4)  # a card without bf16
        return load(folder, scheme, limits, **settings)

    return load_on


@pytest.mark.slow
def test_a_crowd_gets_the_tokens_of_plain_torch(card, load_on, small_model):
    folder = small_model("llama", num_key_value_heads=1)
    requests = [
        (TOKENS[: 28 + seed], Sampling(temperature=seed % 2, top_k=3, seed=seed, max_tokens=3 + 2 * seed, **more))
        for seed, more in enumerate([{"logit_bias": {7: 50}, "logprobs": 1}, {}, {"repetition_penalty": 9}, {}])
    ]

    def answers(loaded):
        engine, sequences = Engine(loaded, LIMITS), []
        for request in requests:
            sequences.append(engine.add(*request))
            engine.step()
        assert max(map(len, run_to_end(engine))) == 3 and sequences[-1].reused
        return [generated(sequence) for sequence in sequences]

    loaded = load_on(card, folder, buckets=[1, 4, 16, 32])
    before = getattr(card, "replays", None)
    assert answers(loaded) == answers(load_on(None, folder))
    assert before is None or card.replays - before > 8
    cores = " + triton-fp8-cores" * card.gpu.has_fp8_cores
    assert loaded.backend.kernel_name(FP8) == f"triton-weight-only{cores}, CUDA graphs"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "scheme", "cache"),
    [
        ("gpt_neox", {"rotary_pct": 0.5}, Scheme("e4m3", "tensor"), "fp16"),
        ("qwen3", {"num_key_value_heads": 1}, DEFAULT_INT4, "e4m3"),
        (
            "gemma3_text",
            {"num_key_value_heads": 1, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
            Scheme("e4m3", "block"),
            "fp16",
        ),
    ],
)
def test_logits_match_plain_torch_however_the_prompt_is_cut(
    card, load_on, small_model, family, settings, scheme, cache
):
    folder = small_model(family, **settings)
    expected = logits_of(load_on(None, folder, scheme, kv_cache_format=cache).forward, TOKENS)
    forward = load_on(card, folder, scheme, buckets=[16], kv_cache_format=cache).forward
    assert mean_kl(expected, logits_of(forward, TOKENS, chunk=15)) < (1e-4 if cache == "e4m3" else 1e-5)
    assert mean_kl(expected, logits_of(forward, TOKENS, chunk=66)) < 2e-3  # activations may be FP8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_moe_text", {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_experts": 3}),
        ("gemma4_text", {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}),
    ],
)
def test_a_recent_family_runs_wholly_in_graphs(card, load_on, small_model, monkeypatch, family, settings):
    folder = small_model(family, num_key_value_heads=1, **settings)
    limits = Limits(32, 1, 3, 3)
    monkeypatch.setattr(Limits, "max_step_tokens", 4)  # so that few kernels are tried
    expected = logits_alone(load_on(None, folder, DEFAULT_INT4, limits=limits), TOKENS[:4], 3, limits)
    loaded = load_on(card, folder, DEFAULT_INT4, limits=limits, buckets=[1, 4])
    assert loaded.backend.kernel_name(DEFAULT_INT4) == "triton-weight-only, CUDA graphs"
    assert mean_kl(expected, logits_alone(loaded, TOKENS[:4], 3, limits)) < 1e-5


def spoil(monkeypatch, owner, name, when=lambda *arguments, **options: True, error=None):
    original = getattr(owner, name)

    def spoilt(*arguments, **options):
        if not when(*arguments, **options):
            return original(*arguments, **options)
        if error:
            raise error
        return original(*arguments, **options).flip(-1)

    monkeypatch.setattr(owner, name, spoilt)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "complaint", "kernel"),
    [
        ("cores", "triton-fp8-cores.*off by", "triton-weight-only, CUDA graphs"),
        ("products", "triton-weight-only.*out of registers", "torch-weight-only"),
        ("rowwise", "triton-norm-activation.*no compiler", "triton-weight-only + triton-fp8-cores"),
        ("attention", "triton-attention.*off by", "triton-weight-only + triton-fp8-cores"),
        ("capture", "cuda-graphs.*not permitted", "triton-weight-only + triton-fp8-cores"),
        ("replay", "cuda-graphs.*off by", "triton-weight-only + triton-fp8-cores"),
        ("sampling", "device-sampling", "triton-weight-only + triton-fp8-cores, CUDA graphs"),
    ],
)
def test_a_kernel_that_fails_or_disagrees_is_replaced_with_a_warning(
    card, load_on, one_layer, monkeypatch, broken, complaint, kernel
):
    if not card.gpu.has_fp8_cores:
        pytest.skip("The expected kernels are those of a card with FP8 cores.")
    faults = {
        "cores": (products, "multiply", lambda x, layer, tile, residual: tile.fp8_cores),
        "products": (products, "multiply", lambda *arguments, **options: True, ValueError("out of registers")),
        "rowwise": (inputs, "prepare", lambda *arguments: True, OSError("no compiler")),
        "attention": (attention, "attend"),
        "capture": (card, "capturing", lambda: True, RuntimeError("operation not permitted")),
        "sampling": (sampling, "sample"),
    }
    if broken == "replay":
        monkeypatch.setattr(card, "capturing", lambda: contextlib.nullcontext(lambda: None))
    else:
        spoil(monkeypatch, *faults[broken])
    heard = []
    loaded, plain = load_on(card, one_layer, warn=heard.append, buckets=[4]), load_on(None, one_layer)
    assert any(re.search(complaint, warning) for warning in heard), heard
    assert loaded.backend.kernel_name(FP8) == kernel
    batch = Batch([Span(TOKENS[:3], 0, [1], 3)])
    assert mean_kl(torch.tensor(plain.forward(batch)), torch.tensor(loaded.forward(batch))) < 1e-5
    assert loaded.sample(batch, [Draw(0, 0, 1, 0, 0)] * 3) == plain.forward(batch).argmax(1).tolist()
    assert loaded.fetch_logits([2, 0]).argmax(1).tolist() == plain.forward(batch).argmax(1)[[2, 0]].tolist()


@pytest.mark.slow
def test_experts_and_recurrent_layers_that_disagree_run_in_torch_and_start_up_says_so(card, monkeypatch):
    for owner, name in ((experts, "mix"), (recurrent, "convolve"), (recurrent, "delta_rule")):
        spoil(monkeypatch, owner, name)
    mixer = DeltaNetSpec(key_heads=1, value_heads=1, key_dim=8, value_dim=8, taps=4)
    layer = LayerSpec(mixer=mixer, experts=ExpertsSpec(count=2, active=1, width=32))
    spec = ModelSpec(family="Hybrid", vocab_size=32, hidden_size=32, context=32, layers=(layer,), norm_epsilon=1e-6)
    limits, heard = Limits(32, 1, 3, 3), []
    monkeypatch.setattr(Limits, "max_step_tokens", 3)
    decision = decide_for(spec, Settings(limits=limits, scheme=FP8), Device("cuda:0", T4))
    ours, theirs = (
        logits_alone(random_model(spec, decision, backend, limits), [5, 1, 9, 2], 3, limits)
        for backend in (TritonBackend(card, torch.float16, heard.append), TorchBackend(card.device))
    )
    assert mean_kl(theirs, ours) < 1e-5
    assert [warning.split()[0] for warning in heard[:-1]] == [
        "triton-convolution",
        "triton-delta-rule",
        "triton-experts,",
    ]
    assert "Plain torch runs this model's experts, recurrent layers" in heard[-1]


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_model_that_transformers_runs_gets_checked_triton_products(card, monkeypatch, is_broken):
    heard, launches = [], []
    spoil(monkeypatch, products, "multiply", lambda *arguments, **options: launches.append(1) or is_broken)
    backend, matrix = TritonBackend(card, torch.float16, heard.append), quantize(torch.randn(20, 48), DEFAULT_INT4)
    layer, x = Linear(DEFAULT_INT4, 20, 48, backend.pack(matrix), None), torch.randn(48, 3).t()
    for _ in range(2):
        launches.clear()
        result = backend.multiply(x.to(card.device), layer).cpu()
        torch.testing.assert_close(result, x @ matrix.dequantize().t(), rtol=0, atol=0.03)
    assert (len(heard), len(launches)) == ((1, 0) if is_broken else (0, 1))


def test_running_out_of_memory_is_not_blamed_on_a_kernel(card, load_on, one_layer, monkeypatch):
    spoil(monkeypatch, products, "multiply", error=torch.OutOfMemoryError("CUDA out of memory"))
    with pytest.raises(MachineError, match="ran out of memory"):
        load_on(card, one_layer)


def test_a_card_that_faults_for_good_is_an_error_with_a_way_out(card, load_on, one_layer, monkeypatch):
    spoil(monkeypatch, inputs, "prepare_in_torch", error=RuntimeError("CUDA error: illegal memory access\nmore"))
    with pytest.raises(MachineError, match=r"illegal memory access\. Set LLAMA_WIZARD_GPU_KERNEL=torch"):
        load_on(card, one_layer)


def test_tiles_are_timed_once_for_each_card():
    tiles = [Tile(16, 32, 64, 4, 2), Tile(16, 64, 64, 4, 2)]

    def timings(card):
        tuner = Tuner(card)
        assert tuner.ranked("a product", tiles, None) == tiles[::-1]
        tuner.save(refuse_warning)
        return card.timings

    assert [timings(SimulatedCard()), timings(SimulatedCard()), timings(SimulatedCard(T4))] == [2, 0, 2]
    for damage in ("{", "[]", '{"version": 1, "seconds": {"a": "b"}}', '{"version": 2}'):
        Tuner(SimulatedCard()).path.write_text(damage)
        assert timings(SimulatedCard()) == 2


@pytest.mark.slow
def test_the_doctors_table_has_every_kernel(card, monkeypatch):
    monkeypatch.setattr(choose, "open_card", lambda decision: card)
    if card.device.type == "cpu":  # the interpreter can't multiply bf16
        monkeypatch.setattr(gpu_kernels, "precisions", lambda gpu, scheme, stored: (scheme, Scheme("fp16"), "fp16"))
        monkeypatch.setattr(gpu_kernels, "graph_buckets", lambda max_batch_size: [1])
    table = gpu_report.check_device(Device(str(card.device), card.gpu))
    assert [check for check in table if not check.passed] == []
    names = {check.kernel for check in table}
    assert {f"triton-weight-only, {scheme}" for scheme in gpu_report.SCHEMES} < names
    assert {"triton-attention, e4m3 cache", "triton-norm-activation", "device-sampling", "cuda-graphs"} < names
    assert {f"triton-experts, {FP8}", "triton-convolution", "triton-delta-rule"} < names


@pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a GPU.")
@pytest.mark.parametrize("tokens", [3, 66])
def test_a_step_waits_for_the_card_once(card, load_on, one_layer, tokens):
    loaded, batch = load_on(card, one_layer), Batch([Span(TOKENS[:tokens], 0, [0, 1, 2], 1)])
    draws = [Draw(1, 5, 0.9, 0, 0.5)]
    loaded.sample(batch, draws)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as heard:
            loaded.sample(batch, draws)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(warning.message) for warning in heard) == 1


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [FP8, DEFAULT_INT4], ids=str)
def test_the_triton_kernels_agree_with_the_c_kernels(card, load_on, one_layer, scheme):
    native = logits_of(load(one_layer, scheme, LIMITS).forward, TOKENS[:20])
    loaded = load_on(card, one_layer, scheme, buckets=[8])
    assert loaded.backend.kernel_name(scheme).startswith("triton")
    assert mean_kl(native, logits_of(loaded.forward, TOKENS[:20], chunk=13)) < 1e-3


def test_the_report_on_a_card_has_its_facts_and_how_its_tiles_compare(monkeypatch):
    card = SimulatedCard()
    tuner, ours = Tuner(card), Tile(16, 32, 256, 2, 4)
    tuner.ranked("e4m3 (row) 8x8", [ours, ours._replace(library=True), ours._replace(rows=64)], lambda tile: None)
    tuner.save(refuse_warning)
    assert tuner.against_library() == {"e4m3 (row) 8x8": pytest.approx(2 / 3)}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (7e9, 8e9))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(multi_processor_count=4))
    monkeypatch.setattr(gpu_report, "find_device", lambda name: Device("cpu", replace(card.gpu, free_bytes=2**20)))
    monkeypatch.setattr(gpu_report, "open_card", lambda decision: card)
    monkeypatch.setattr(gpu_report, "check_device", lambda device: [])
    report = {check.kernel: check.detail for check in gpu_report.check_devices() if check.passed}
    assert report["GB taken by the context and other programs"] == "1.0" and report["Triton"] == triton.__version__
    assert report["tiles"].startswith("ours beat the library's in 1 of 1 product,") and "GB/s read" in report
