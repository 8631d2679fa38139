"""Device and kernel choice. The GPU is mocked, and its back end's logic runs on the CPU."""

import pytest
import torch

from llama_wizard import hardware
from llama_wizard.errors import MachineError
from llama_wizard.providers.reference import startup
from llama_wizard.providers.reference.kernels import choose, torch_linear
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.schemes import DEFAULT_INT8, Scheme
from support.engine import FP8, QUANTIZED, load, logits_of, mean_kl, random_tokens, refuse_warning, transformers_logits

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(hardware, "nvidia_gpus", list)


def pretend_card(monkeypatch, capability):
    probe = torch_linear.fp8_cores_fault
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(choose, "launch_fault", lambda device: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch_linear, "fp8_cores_fault", lambda device, scheme: probe(CPU, scheme))


@pytest.mark.parametrize(
    ("built", "gpus", "cause"), [(False, 1, "CPU-only build"), (True, 1, "driver"), (True, 0, "no GPU")]
)
def test_an_unusable_gpu_that_was_asked_for_is_an_error(no_cuda, monkeypatch, built, gpus, cause):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(hardware, "nvidia_gpus", lambda: [hardware.Gpu("T4", (7, 5), 2**34)] * gpus)
    with pytest.raises(MachineError, match=cause):
        choose.choose_device("cuda", refuse_warning)


def test_auto_warns_only_when_it_passes_over_a_gpu(no_cuda, monkeypatch):
    assert choose.choose_device("auto", refuse_warning) == CPU
    monkeypatch.setattr(hardware, "nvidia_gpus", lambda: [hardware.Gpu("Tesla T4", (7, 5), 2**34)])
    warnings = []
    assert choose.choose_device("auto", warnings.append) == CPU
    assert "not on the Tesla T4" in warnings[0]


def test_auto_takes_a_usable_gpu(monkeypatch):
    pretend_card(monkeypatch, (9, 0))
    assert choose.choose_device("auto", refuse_warning) == GPU
    assert choose.choose_device("cuda:1", refuse_warning) == torch.device("cuda", 1)
    with pytest.raises(MachineError, match="cuda:0 to cuda:1"):
        choose.choose_device("cuda:2", refuse_warning)


@pytest.mark.parametrize(
    ("capability", "scheme", "stored", "kernel", "half"),
    [
        ((7, 5), FP8, "bf16", "torch-weight-only", "fp16"),
        ((8, 6), FP8, "bf16", "torch-weight-only", "bf16"),
        ((8, 9), FP8, "bf16", "torch-scaled-mm", "bf16"),
        ((9, 0), Scheme("e5m2", "tensor"), "fp16", "torch-scaled-mm", "fp16"),
        ((9, 0), Scheme("e4m3", "block"), "bf16", "torch-weight-only", "bf16"),
        ((9, 0), DEFAULT_INT8, "bf16", "torch-weight-only", "bf16"),
    ],
)
def test_kernels_follow_the_card(monkeypatch, capability, scheme, stored, kernel, half):
    pretend_card(monkeypatch, capability)
    choice = choose.choose_kernels(GPU, scheme, stored, 2, refuse_warning)
    assert (choice.backend.kernel_name(scheme), choice.half, choice.head) == (kernel, half, Scheme(half))


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_a_failing_fp8_product_is_replaced_with_a_warning(monkeypatch, fault):
    def broken(a, b, *scales, **options):
        if fault == "raises":
            raise RuntimeError("not supported")
        return torch.zeros(len(a), b.shape[1])

    pretend_card(monkeypatch, (12, 0))
    monkeypatch.setattr(torch, "_scaled_mm", broken)
    warnings = []
    assert choose.choose_kernels(GPU, FP8, "bf16", 2, warnings.append).backend.kernel_name(FP8) == "torch-weight-only"
    assert "weight-only" in warnings[0]


@pytest.mark.parametrize("scheme", QUANTIZED, ids=str)
@pytest.mark.parametrize("family", ["tiny_llama", "tiny_neox"])
def test_the_gpu_back_end_agrees_with_the_c_kernels(monkeypatch, request, family, scheme):
    folder, tokens = request.getfixturevalue(family), random_tokens(40)
    native = logits_of(load(folder, scheme).forward, tokens)
    for fp8_cores, limit in [(False, 1e-3), (True, 0.02)]:
        choice = choose.Choice(TorchBackend(CPU, torch.bfloat16, fp8_cores), scheme, Scheme("bf16"), "bf16")
        monkeypatch.setattr(startup, "choose_kernels", lambda *arguments, choice=choice: choice)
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
