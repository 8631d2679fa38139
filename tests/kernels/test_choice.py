"""Device and kernel choice. The GPU is mocked, and its back end's logic runs on the CPU."""

import re
from dataclasses import replace

import pytest
import torch

from llama_wizard import hardware, installed_torch
from llama_wizard.architecture import spec_from
from llama_wizard.errors import MachineError
from llama_wizard.installed_torch import InstalledTorch
from llama_wizard.inventory.contents import StoredAs
from llama_wizard.providers.reference.kernels import choose, probe
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.kernels.machine import find_device, kernel_names, this_machine
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.loading import load as loading
from llama_wizard.providers.reference.model.decision import Device, Settings, decide
from llama_wizard.schemes import DEFAULT_INT8, Scheme
from support.engine import (
    FP8,
    LIMITS,
    QUANTIZED,
    load,
    logits_of,
    mean_kl,
    random_tokens,
    refuse_warning,
    run_on,
    transformers_logits,
)
from support.gpu import A100, H100, MI300, RTX3090, RTX4090, RTX5090, T4, SimulatedCard
from support.models import SIZES

SPEC = spec_from({"model_type": "llama", **SIZES}, "tiny")
NO_TRITON = {"has_triton": False, "kernel_fault": "Triton can't run (ModuleNotFoundError: triton)"}


@pytest.fixture
def machine_with(monkeypatch):
    def machine_with(gpus, platform, cuda=None, cards_that_torch_sees=0):
        monkeypatch.setattr(hardware, "gpus", lambda: gpus)
        monkeypatch.setattr(installed_torch, "find", lambda: InstalledTorch("2.13.0", "", platform, cuda))
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: platform != "cpu")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: cards_that_torch_sees > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards_that_torch_sees)
        monkeypatch.setattr(probe, "describe", lambda device: gpus[device.index])
        monkeypatch.setattr(probe, "launch_fault", lambda device: None)
        monkeypatch.setattr(probe, "triton_fault", lambda device: None)

    return machine_with


OLD_DRIVER = replace(RTX3090, total_bytes=2**34, driver="550.54", driver_cuda=12)
NEW_DRIVER = replace(H100, total_bytes=2**36, driver="580.65", driver_cuda=13)
UNUSABLE = [
    ([NEW_DRIVER], "cpu", None, "for the CPU only.*pip install"),
    (
        [replace(MI300, total_bytes=2**37, architecture="gfx942")],
        "cuda",
        (13, 0),
        "for NVIDIA cards.*pip install.*rocm",
    ),
    ([OLD_DRIVER], "cuda", (13, 0), "for CUDA 13.*pip install.*cu12"),
]


@pytest.mark.parametrize(
    ("gpus", "platform", "cuda", "cause"),
    [
        *UNUSABLE,
        ([NEW_DRIVER], "cuda", (13, 0), "can't start on driver 580.65"),
        ([], "cuda", (13, 0), "No GPU is visible.*container"),
    ],
)
def test_an_unusable_gpu_that_was_asked_for_is_an_error(machine_with, gpus, platform, cuda, cause):
    machine_with(gpus, platform, cuda)
    with pytest.raises(MachineError, match=cause):
        find_device("cuda")


@pytest.mark.parametrize(("gpus", "platform", "cuda", "cause"), UNUSABLE)
def test_the_planner_and_the_engine_pass_over_a_card_alike(machine_with, gpus, platform, cuda, cause):
    machine_with(gpus, platform, cuda)
    device = find_device("auto")
    assert device == this_machine().device_for("auto") and device.name == "cpu"
    assert re.search(f"not on the {gpus[0].name}.*{cause}", device.notes[0])
    with pytest.raises(MachineError, match=cause):
        this_machine().device_for("cuda")


def test_auto_says_nothing_where_there_is_no_card(machine_with):
    machine_with([], "cuda", (13, 0))
    assert (find_device("auto").name, find_device("auto").notes) == ("cpu", ())


def test_auto_takes_a_usable_gpu(machine_with):
    machine_with([NEW_DRIVER] * 2, "cuda", (13, 0), cards_that_torch_sees=2)
    assert [find_device(wanted).name for wanted in ("auto", "cuda:1")] == ["cuda:0", "cuda:1"]
    with pytest.raises(MachineError, match="cuda:0 to cuda:1"):
        find_device("cuda:2")


def test_a_card_that_torch_has_no_code_for_is_unusable(machine_with, monkeypatch):
    machine_with([NEW_DRIVER] * 2, "cuda", (13, 0), cards_that_torch_sees=2)
    monkeypatch.setattr(probe, "launch_fault", lambda device: "no kernel image")
    device = find_device("auto")
    assert device.name == "cpu" and "no kernel image" in device.notes[0]
    with pytest.raises(MachineError, match="no kernel image"):
        find_device("cuda:1")


def decision_for(gpu, scheme, stored="bf16", **device):
    return decide(
        "tiny", SPEC, StoredAs(stored), Settings(limits=LIMITS, scheme=scheme), Device("cuda:0", gpu, **device)
    )


@pytest.fixture
def backend_for(monkeypatch):
    monkeypatch.setattr(choose, "open_card", lambda decision: SimulatedCard(decision.device.gpu))
    return lambda decision, warn=refuse_warning: choose.make_backend(decision, 1, warn)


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
def test_kernels_follow_the_card_and_the_batch(backend_for, gpu, prefill, half):
    pytest.importorskip("triton")
    from llama_wizard.providers.reference.kernels.gpu import backend, products, tiles

    for scheme in QUANTIZED:
        decision = decision_for(gpu, scheme)
        assert (type(backend_for(decision)), decision.half, decision.head) == (
            backend.TritonBackend,
            half,
            Scheme(half),
        )
        expected = ("triton-weight-only", prefill if scheme.is_fp8 else "triton-weight-only")
        assert kernel_names(decision) == expected
        for tokens, kernel in [(1, expected[0]), (63, expected[0]), (64, expected[1]), (2048, expected[1])]:
            assert {products.kernel_of(scheme, tile) for tile in tiles.candidates(gpu, scheme, tokens)[0]} == {kernel}


@pytest.mark.parametrize(
    ("scheme", "stored", "half"),
    [(FP8, "fp16", "fp16"), (Scheme("bf16"), "fp16", "bf16"), (Scheme("fp16"), "bf16", "fp16")],
)
def test_sixteen_bits_follow_the_request_and_then_the_checkpoint(scheme, stored, half):
    assert decision_for(A100, scheme, stored).half == half


def test_a_card_without_bf16_says_so():
    decision = decision_for(T4, Scheme("bf16"))
    assert decision.scheme == Scheme("fp16") and "has no bf16" in decision.notes[0]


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
def test_without_triton_torch_takes_over_with_a_warning(backend_for, gpu, scheme, kernel):
    decision = decision_for(gpu, scheme, **NO_TRITON)
    assert backend_for(decision).kernel_name(scheme) == kernel_names(decision)[0] == kernel
    assert "Triton can't run (ModuleNotFoundError" in decision.notes[0]


def test_apple_gets_plain_torch(backend_for):
    decision = decision_for(hardware.Gpu("Apple GPU", (0, 0), 0, platform="mps"), FP8)
    assert (backend_for(decision).kernel_name(FP8), decision.half) == ("torch-weight-only", "fp16")


def test_the_kernel_setting_reaches_the_plan_and_the_engine(machine_with, monkeypatch):
    machine_with([NEW_DRIVER], "cuda", (13, 0), cards_that_torch_sees=1)
    monkeypatch.setenv("LLAMA_WIZARD_GPU_KERNEL", "torch")
    assert find_device("auto") == this_machine().device_for("auto") == Device("cuda:0", NEW_DRIVER, has_triton=False)
    monkeypatch.setenv("LLAMA_WIZARD_GPU_KERNEL", "cuda")
    with pytest.raises(MachineError, match="triton or torch"):
        find_device("auto")


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_a_failing_fp8_product_is_replaced_with_a_warning(backend_for, monkeypatch, fault):
    def broken(a, b, *scales, **options):
        if fault == "raises":
            raise RuntimeError("not supported")
        return torch.zeros(len(a), b.shape[1])

    monkeypatch.setattr(torch, "_scaled_mm", broken)
    warnings = []
    assert (
        backend_for(decision_for(RTX5090, FP8, has_triton=False), warnings.append).kernel_name(FP8)
        == "torch-weight-only"
    )
    assert "weight-only" in warnings[0]


@pytest.mark.parametrize("scheme", QUANTIZED, ids=str)
@pytest.mark.parametrize("family", ["tiny_llama", "tiny_neox"])
def test_plain_torch_in_a_cards_precisions_agrees_with_the_c_kernels(monkeypatch, request, family, scheme):
    folder, tokens = request.getfixturevalue(family), random_tokens(40)
    native = logits_of(load(folder, scheme).forward, tokens)
    for fp8_cores, limit in [(False, 1e-3), (True, 0.02)]:
        run_on(monkeypatch, TorchBackend("cpu", torch.bfloat16, fp8_cores), H100)
        assert mean_kl(native, logits_of(load(folder, scheme).forward, tokens, chunk=13)) < limit


def test_without_c_kernels_weights_stay_16_bit_and_the_user_is_told(monkeypatch, tiny_llama):
    monkeypatch.setattr(library, "load_fault", lambda: "The C kernels are unavailable")
    warnings, tokens = [], random_tokens(40)
    loaded = load(tiny_llama, FP8, warn=warnings.append)
    assert "held in 16 bits" in warnings[0]
    assert "Install a C compiler" in warnings[0]
    assert loaded.model.weights.layers[0].linears["qkv"][0].arrays["codes"].dtype == torch.bfloat16
    assert mean_kl(transformers_logits(tiny_llama, tokens), logits_of(loaded.forward, tokens)) < 1e-5


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(library.ISA_VARIABLE, "altivec")
    with pytest.raises(MachineError, match="portable"):
        library.choose_isa()


@pytest.mark.parametrize(
    ("gpu", "device", "held"),
    [
        (replace(A100, free_bytes=2**32), NO_TRITON, Scheme("bf16")),
        (replace(T4, capability=(6, 1), free_bytes=2**32), {}, Scheme("fp16")),
        (replace(A100, free_bytes=2**28), NO_TRITON, FP8),  # there is no room
        (replace(H100, free_bytes=2**32), NO_TRITON, FP8),  # torch has an FP8 product for it
        (replace(A100, free_bytes=2**32), {"has_triton": False}, FP8),  # the user asked for plain torch
    ],
)
def test_a_card_without_a_quantized_product_holds_16_bits_if_they_fit(tiny_llama, monkeypatch, gpu, device, held):
    run_on(monkeypatch, TorchBackend(torch.device("cpu")), gpu)
    monkeypatch.setattr(loading, "find_device", lambda wanted: Device("cuda:0", gpu, **device))
    monkeypatch.setattr(loading, "check_fit", lambda *arguments: None)
    warnings = []
    loaded = load(tiny_llama, FP8, warn=warnings.append, offload="none")
    assert {linear.scheme for linear in loaded.model.weights.linears()} - {loaded.decision.head} <= {held}
    assert loaded.decision.scheme == held and any("so it is used" in each for each in warnings) == (held != FP8)
