"""Holds weights in 16 bits on a card that has no kernel for quantized ones, if there is room.

Plain torch would decode every matrix again for each token, which moves some forty times the weights' bytes.
"""

from dataclasses import replace

from llama_wizard import footprint, gpu_kernels
from llama_wizard.architecture import ModelSpec
from llama_wizard.providers.reference.model.decision import Decision, Settings
from llama_wizard.providers.reference.model.offload import card_bytes
from llama_wizard.schemes import Scheme

_CARD_SHARE = 0.9  # nobody asked for the wider weights, so they must not make a tight fit


def widened(spec: ModelSpec, settings: Settings, decision: Decision, free_bytes: int, ranks: int) -> Decision | None:
    """None if the decision stands. `free_bytes` are the card's, before the driver's context is made."""
    device, gpu = decision.device, decision.device.gpu
    if not gpu or gpu.platform == "mps" or ranks > 1 or spec.fallback or settings.offload not in ("auto", "none"):
        return None
    has_turned_triton_off = gpu_kernels.suits_triton(gpu, decision.scheme) and not device.kernel_fault
    if gpu_kernels.kernel_names(gpu, decision.scheme, device.has_triton)[0] != gpu_kernels.TORCH_WEIGHT_ONLY:
        return None
    scheme = Scheme(decision.half)
    wide = replace(decision, scheme=scheme, head=scheme, label=str(scheme))
    needed = card_bytes(spec, footprint.weights_bytes(spec, scheme, scheme), wide, settings.limits)
    if has_turned_triton_off or needed + settings.reserved_bytes > _CARD_SHARE * free_bytes:
        return None
    note = f"Without Triton, {scheme} is far faster than {decision.scheme} on the {gpu.name}. It fits, so it is used."
    return replace(wide, notes=(*decision.notes, note))
