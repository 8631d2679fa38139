"""An estimate of one stream's decoding speed, which is bound by reading the weights."""

from llama_wizard import footprint
from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.parts import ExpertsPart
from llama_wizard.providers.reference.kernels.cpu import matrices
from llama_wizard.providers.reference.kernels.machine import kernel_names
from llama_wizard.providers.reference.model.decision import Decision
from llama_wizard.providers.reference.planner.facts import Facts
from llama_wizard.providers.reference.planner.machines import bandwidth_of

# Weights that one core decodes in a second. x86's rates follow int4 on Zen 4, and Arm's are cautious guesses.
_WEIGHTS_PER_CORE = {
    "amx": 28e9,
    "avx512-bf16": 28e9,
    "avx512-vnni": 28e9,
    "avx512": 25e9,
    "avx-vnni": 25e9,
    "avx2": 25e9,
    "neon-i8mm": 14e9,
    "neon-dotprod": 14e9,
    "neon": 10e9,
    "portable": 2e9,
    "torch": 2e9,
}
_BYTES_PER_CORE = 20e9
_HOST_BANDWIDTH = 60e9  # two channels, as in a desktop
# These two reproduce torchao's published 127 (bf16) and 178 (FP8) tokens a second for Llama 3.1 8B on an H100.
_GPU_BANDWIDTH_SHARE = 0.92
_GPU_SECONDS_PER_LAYER = 94e-6
# A step that is partly on the CPU has no CUDA graph. Python takes 13 ms to launch the 32 layers of Llama 3.1 8B.
_LAUNCH_SECONDS_PER_LAYER = 400e-6
_MODEST_GPU_BANDWIDTH = 250e9  # for a card that we don't know, where the CPU takes most of the time anyway


def _cpu_seconds(kernel: str, threads: int, parameters: int, size: int) -> float:
    decoding = parameters / (_WEIGHTS_PER_CORE[kernel] * threads)
    return max(decoding, size / min(_BYTES_PER_CORE * threads, _HOST_BANDWIDTH))


def offloaded_speed(spec: ModelSpec, decision: Decision, threads: int) -> float | None:
    """The CPU and the card take turns, so their times add up."""
    offload, gpu = decision.offload, decision.device.gpu
    assert offload is not None and offload.host.isa is not None and gpu is not None
    if decision.backend != "triton":
        return None
    parameters = sum(
        footprint.active_part_parameters(part)
        for layer, part in spec.products
        if layer < offload.layers or (isinstance(part, ExpertsPart) and layer in offload.expert_layers)
    )
    kernel = matrices.kernel_name(offload.host.isa, decision.scheme)
    reading = offload.card_active_bytes / ((bandwidth_of(gpu) or _MODEST_GPU_BANDWIDTH) * _GPU_BANDWIDTH_SHARE)
    launching = len(decision.own_layers(spec)) * _LAUNCH_SECONDS_PER_LAYER
    # The card works while later kernels are launched, unless each layer waits for its experts.
    on_card = reading + launching if offload.expert_layers else max(reading, launching)
    return 1 / (_cpu_seconds(kernel, threads, parameters, offload.active_bytes) + on_card)


def estimate_speed(facts: Facts, decision: Decision, threads: int) -> float | None:
    """Tokens a second, or None if there is no basis for a figure."""
    # A token reads only its own experts, and both reads and writes the recurrent state.
    size = facts.weights(decision).active + 2 * footprint.recurrent_bytes(facts.spec, slots=1)
    gpu, kernel = decision.device.gpu, kernel_names(decision)[0]
    if facts.spec.fallback:
        return None
    if decision.offload:
        return offloaded_speed(facts.spec, decision, threads)
    if gpu is None:
        return 1 / _cpu_seconds(kernel, threads, footprint.active_parameters(facts.spec), size)
    if not (bandwidth := bandwidth_of(gpu)) or kernel.startswith("torch"):
        return None
    return 1 / (size / (bandwidth * _GPU_BANDWIDTH_SHARE) + len(facts.spec.layers) * _GPU_SECONDS_PER_LAYER)
