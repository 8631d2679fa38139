"""Device and kernel choice. The GPU is mocked, and its back end's logic runs on the CPU."""

import pytest
import torch

from llama_wizard import gpu_kernels, hardware
from llama_wizard.errors import MachineError
from llama_wizard.providers.reference.kernels import choose
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.loading import load as loading
from llama_wizard.schemes import DEFAULT_INT8, Scheme
from support.engine import FP8, QUANTIZED, load, logits_of, mean_kl, random_tokens, refuse_warning, transformers_logits
from support.gpu import A100, H100, MI300, RTX3090, RTX4090, RTX5090, T4, SimulatedCard

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(hardware, "gpus", list)


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(choose, "launch_fault", lambda device: None)


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setattr(choose, "triton_fault", lambda card: "ModuleNotFoundError: triton")


@pytest.mark.parametrize(
    ("built", "gpus", "cause"),
    [
        (False, [T4], "CPU-only build. Install a CUDA"),
        (False, [MI300], "CPU-only build. Install a ROCm"),
        (True, [T4], "can't start on driver 470.57"),
        (True, [MI300], "another maker"),
        (True, [], "no GPU is visible.*container"),
    ],
)
def test_an_unusable_gpu_that_was_asked_for_is_an_error(no_cuda, monkeypatch, built, gpus, cause):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(hardware, "gpus", lambda: gpus)
    with pytest.raises(MachineError, match=cause):
        choose.choose_device("cuda", refuse_warning)


def test_auto_warns_only_when_it_passes_over_a_gpu(no_cuda, monkeypatch):
    assert choose.choose_device("auto", refuse_warning) == CPU
    monkeypatch.setattr(hardware, "gpus", lambda: [T4])
    warnings = []
    assert choose.choose_device("auto", warnings.append) == CPU
    assert "not on the Tesla T4" in warnings[0]


def test_auto_takes_a_usable_gpu(two_cards):
    assert choose.choose_device("auto", refuse_warning) == GPU
    assert choose.choose_device("cuda:1", refuse_warning) == torch.device("cuda", 1)
    with pytest.raises(MachineError, match="cuda:0 to cuda:1"):
        choose.choose_device("cuda:2", refuse_warning)


def test_a_card_that_torch_has_no_code_for_is_unusable(two_cards, monkeypatch):
    monkeypatch.setattr(choose, "launch_fault", lambda device: "no kernel image")
    warnings = []
    assert choose.choose_device("auto", warnings.append) == CPU
    assert "no kernel image" in warnings[0]
    with pytest.raises(MachineError, match="no kernel image"):
        choose.choose_device("cuda:1", refuse_warning)


@pytest.mark.parametrize(
    ("gpu", "prefill", "half"),
    [
        (T4, "triton-weight-only", "fp16"),
        (A100, "triton-weight-only", "bf16"),
        (RTX3090, "triton-weight-only", "bf16"),
        (RTX4090, "triton-fp8-cores", "bf16"),
        (H100, "triton-fp8-cores", "bf16"),
        (RTX5090, "triton-fp8-cores", "bf16"),
        (MI300, "triton-weight-only", "bf16"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_kernels_follow_the_card_and_the_batch(monkeypatch, gpu, prefill, half):
    pytest.importorskip("triton")
    from llama_wizard.providers.reference.kernels.gpu import backend, products, tiles

    monkeypatch.setattr(choose, "triton_fault", lambda card: None)
    for scheme in QUANTIZED:
        choice = choose.gpu_kernels_for(SimulatedCard(gpu), scheme, "bf16", refuse_warning)
        assert (type(choice.backend), choice.half, choice.head) == (backend.TritonBackend, half, Scheme(half))
        expected = ("triton-weight-only", prefill if scheme.is_fp8 else "triton-weight-only")
        assert gpu_kernels.kernel_names(gpu, scheme) == expected
        for tokens, kernel in [(1, expected[0]), (63, expected[0]), (64, expected[1]), (2048, expected[1])]:
            assert {products.kernel_of(scheme, tile) for tile in tiles.candidates(gpu, scheme, tokens)[0]} == {kernel}


@pytest.mark.parametrize(
    ("scheme", "stored", "half"),
    [(FP8, "fp16", "fp16"), (Scheme("bf16"), "fp16", "bf16"), (Scheme("fp16"), "bf16", "fp16")],
)
def test_sixteen_bits_follow_the_request_and_then_the_checkpoint(no_triton, scheme, stored, half):
    assert choose.gpu_kernels_for(SimulatedCard(A100), scheme, stored, lambda warning: None).half == half


def test_a_card_without_bf16_says_so(no_triton):
    warnings = []
    assert choose.gpu_kernels_for(SimulatedCard(T4), Scheme("bf16"), "bf16", warnings.append).scheme == Scheme("fp16")
    assert "has no bf16" in warnings[0]


@pytest.mark.parametrize(
    ("gpu", "scheme", "kernel"),
    [
        (RTX3090, FP8, "torch-weight-only"),
        (RTX4090, FP8, "torch-scaled-mm"),
        (H100, Scheme("e4m3", "block"), "torch-weight-only"),
        (H100, DEFAULT_INT8, "torch-weight-only"),
        (MI300, FP8, "torch-weight-only"),
    ],
)
def test_without_triton_torch_takes_over_with_a_warning(no_triton, gpu, scheme, kernel):
    warnings = []
    assert (
        choose.gpu_kernels_for(SimulatedCard(gpu), scheme, "bf16", warnings.append).backend.kernel_name(scheme)
        == kernel
    )
    assert "Triton can't run (ModuleNotFoundError" in warnings[0]


def test_apple_gets_plain_torch():
    apple = hardware.Gpu("Apple GPU", (0, 0), 0, platform="mps")
    choice = choose.gpu_kernels_for(SimulatedCard(apple), FP8, "bf16", refuse_warning)
    assert (choice.backend.kernel_name(FP8), choice.half) == (gpu_kernels.kernel_names(apple, FP8)[0], "fp16")


def test_a_misspelt_kernel_setting_is_refused(monkeypatch):
    monkeypatch.setenv("LLAMA_WIZARD_GPU_KERNEL", "cuda")
    with pytest.raises(MachineError, match="triton or torch"):
        choose.gpu_kernels_for(SimulatedCard(H100), FP8, "bf16", refuse_warning)


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_a_failing_fp8_product_is_replaced_with_a_warning(monkeypatch, fault):
    def broken(a, b, *scales, **options):
        if fault == "raises":
            raise RuntimeError("not supported")
        return torch.zeros(len(a), b.shape[1])

    monkeypatch.setenv("LLAMA_WIZARD_GPU_KERNEL", "torch")
    monkeypatch.setattr(torch, "_scaled_mm", broken)
    warnings = []
    assert (
        choose.gpu_kernels_for(SimulatedCard(RTX5090), FP8, "bf16", warnings.append).backend.kernel_name(FP8)
        == "torch-weight-only"
    )
    assert "weight-only" in warnings[0]


@pytest.mark.parametrize("scheme", QUANTIZED, ids=str)
@pytest.mark.parametrize("family", ["tiny_llama", "tiny_neox"])
def test_the_gpu_back_end_agrees_with_the_c_kernels(monkeypatch, request, family, scheme):
    folder, tokens = request.getfixturevalue(family), random_tokens(40)
    native = logits_of(load(folder, scheme).forward, tokens)
    for fp8_cores, limit in [(False, 1e-3), (True, 0.02)]:
        choice = choose.Choice(TorchBackend(CPU, torch.bfloat16, fp8_cores), scheme, Scheme("bf16"), "bf16")
        monkeypatch.setattr(loading, "choose_kernels", lambda *arguments, choice=choice: choice)
        assert mean_kl(native, logits_of(load(folder, scheme).forward, tokens, chunk=13)) < limit


def test_without_c_kernels_weights_stay_16_bit_and_the_user_is_told(monkeypatch, tiny_llama):
    monkeypatch.setattr(library, "load_fault", lambda: "The C kernels are unavailable")
    warnings, tokens = [], random_tokens(40)
    loaded = load(tiny_llama, FP8, warn=warnings.append)
    assert "held in 16 bits" in warnings[0]
    assert "Install a C compiler" in warnings[0]
    assert loaded.model.weights.layers[0].qkv.arrays["codes"].dtype == torch.bfloat16
    assert mean_kl(transformers_logits(tiny_llama, tokens), logits_of(loaded.forward, tokens)) < 1e-5


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(library.ISA_VARIABLE, "altivec")
    with pytest.raises(MachineError, match="portable"):
        library.choose_isa()
