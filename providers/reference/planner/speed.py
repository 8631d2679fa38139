"""An estimate of one stream's decoding speed, which is bound by reading the weights."""

from llama_wizard import footprint
from llama_wizard.providers.reference.kernels.machine import kernel_names
from llama_wizard.providers.reference.model.decision import Decision
from llama_wizard.providers.reference.planner.facts import Facts
from llama_wizard.providers.reference.planner.machines import bandwidth_of

# Weights that one core decodes in a second. A kernel that was never timed has the rate of the most similar one.
_WEIGHTS_PER_CORE = {
    "avx512-bf16": 25e9,
    "avx512-vnni": 20e9,
    "avx512": 20e9,
    "avx-vnni": 14e9,
    "avx2": 14e9,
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


def estimate_speed(facts: Facts, decision: Decision, threads: int) -> float | None:
    """Tokens a second, or None if there is no basis for a figure."""
    # A token reads only its own experts, and both reads and writes the recurrent state.
    size = facts.weights(decision).active + 2 * footprint.recurrent_bytes(facts.spec, slots=1)
    gpu, kernel = decision.device.gpu, kernel_names(decision)[0]
    if facts.spec.fallback:
        return None
    if gpu is None:
        decoding = footprint.active_parameters(facts.spec) / (_WEIGHTS_PER_CORE[kernel] * threads)
        return 1 / max(decoding, size / min(_BYTES_PER_CORE * threads, _HOST_BANDWIDTH))
    if not (bandwidth := bandwidth_of(gpu)) or kernel.startswith("torch"):
        return None
    return 1 / (size / (bandwidth * _GPU_BANDWIDTH_SHARE) + len(facts.spec.layers) * _GPU_SECONDS_PER_LAYER)
