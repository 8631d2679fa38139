"""Chooses what runs on the CPU when a card is too small: experts first, and then whole layers.

The CPU takes the first layers, so a step's rows go to the card once, and the head stays there.
"""

import bisect
from dataclasses import replace

from llama_wizard import footprint, gpu_kernels
from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.footprint import WeightSizes
from llama_wizard.providers.reference.model.decision import Decision, Device, Offload, OffloadSetting, Settings
from llama_wizard.providers.reference.model.limits import Limits

_CARD_SHARE = 0.98  # a split fills the card, and torch's allocator needs some slack
_LEAST_USEFUL = Limits(max_seq_len=512, max_batch_size=1)  # weights that leave no room for this don't fit
_USUAL = Limits(max_seq_len=4096, max_batch_size=1)


def _cuts(spec: ModelSpec) -> list[int]:
    """The numbers of layers that the CPU can take. A layer stays with the one whose KV cache it reads."""
    mixers = [layer.mixer for layer in spec.layers]
    parting = {
        cut
        for index, mixer in enumerate(mixers)
        if isinstance(mixer, AttentionSpec) and mixer.kv_source is not None
        for cut in range(mixer.kv_source + 1, index + 1)
    }
    return [cut for cut in range(1, len(mixers) + 1) if cut not in parting]


def require_offloadable(name: str, spec: ModelSpec, setting: OffloadSetting) -> None:
    """Refuses a split, asked for by name or number, that this model can't have on any machine."""
    if setting in ("auto", "none"):
        return
    if spec.fallback:
        raise BadInputError(f"{name} runs through transformers, so no part of it can be offloaded.", "Remove offload.")
    if setting == "experts":
        if not any(layer.experts for layer in spec.layers):
            raise BadInputError(
                f"offload is experts, but {name} has none.", "Set offload to auto, or to a number of layers."
            )
    elif setting not in (cuts := _cuts(spec)):
        if setting > len(spec.layers):
            raise BadInputError(
                f"offload is {setting}, but {name} has {len(spec.layers)} layers.",
                "Give the number of layers to run on the CPU, or auto.",
            )
        at = bisect.bisect(cuts, setting)
        raise BadInputError(
            f"offload is {setting}, which would part layers of {name} that share a KV cache.",
            f"Set it to {' or '.join(map(str, cuts[max(at - 1, 0) : at + 1]))}, or to auto.",
        )


def state_bytes(spec: ModelSpec, layers: range, decision: Decision, limits: Limits) -> tuple[int, int]:
    """The full KV cache of some of a model's layers, and their recurrent state."""
    capacity = limits.capacity(footprint.state_of(spec))
    part = replace(spec, layers=spec.layers[layers.start : layers.stop])
    recurrent = footprint.recurrent_bytes(part, capacity.recurrent_slots)
    return footprint.state_bytes(part, capacity, decision.cache) - recurrent, recurrent


def card_bytes(spec: ModelSpec, weights_bytes: int, decision: Decision, limits: Limits) -> int:
    """All that a model takes on its card, the driver's context included. `weights_bytes` are the whole model's."""
    limits, offload = decision.limits(limits), decision.offload
    state = state_bytes(spec, decision.own_layers(spec), decision, limits)
    workspace = gpu_kernels.workspace_bytes(spec, limits.max_batch_size)
    return weights_bytes - (offload.weights_bytes if offload else 0) + sum(state) + workspace


def _obstacle(spec: ModelSpec, decision: Decision, host: Device, ranks: int) -> tuple[str, str] | None:
    """Why nothing can be offloaded, and the fix."""
    if decision.device.name == "mps":
        return "An Apple GPU shares the system's memory", "Remove offload."
    if spec.fallback:
        return "It runs through transformers", "Remove offload."
    if ranks > 1:
        return "It is split over several GPUs", "Remove offload or tensor_parallel_size."
    if decision.scheme.format == "fp32":
        return "It is held in fp32", "Choose another quantization."
    if host.isa is None:
        return host.kernel_fault or "The C kernels are unavailable", host.kernel_fix
    return None


def _split(spec: ModelSpec, sizes: WeightSizes, host: Device, layers: int, experts: list[int]) -> Offload:
    """The first `layers` whole, and the experts of those among `experts` that come after them."""
    after = tuple(index for index in experts if index >= layers)
    held = sum(sizes.layers[:layers]) + sum(sizes.experts[index] for index in after)
    unread = sum(
        sizes.experts[index] * (mixture.count - mixture.active) // mixture.count
        for index in (*range(layers), *after)
        if (mixture := spec.layers[index].experts)
    )
    return Offload(
        host=host,
        layers=layers,
        expert_layers=after,
        model_layers=len(spec.layers),
        weights_bytes=held,
        active_bytes=held - unread,
        card_active_bytes=sizes.active - (held - unread),
    )


def with_offload(
    name: str,
    spec: ModelSpec,
    sizes: WeightSizes,
    settings: Settings,
    decision: Decision,
    *,
    host: Device,
    free_bytes: int,
    ranks: int = 1,
) -> Decision:
    """Adds the split, if there is to be one. `free_bytes` are the card's, before the driver's context is made."""
    setting, gpu = settings.offload, decision.device.gpu
    if setting == "none" or gpu is None:
        return decision
    obstacle = _obstacle(spec, decision, host, ranks)
    experts = [index for index, layer in enumerate(spec.layers) if layer.experts]

    def split(layers: int, expert_layers: list[int]) -> Decision:
        return replace(decision, offload=_split(spec, sizes, host, layers, expert_layers))

    def least_split(limits: Limits) -> Decision | None:
        def fits(step: tuple[int, list[int]]) -> bool:
            needed = card_bytes(spec, sizes.total, split(*step), limits) + settings.reserved_bytes
            return needed <= free_bytes * _CARD_SHARE

        # Each step leaves less on the card than the one before.
        steps = [(0, experts[: count + 1]) for count in range(len(experts))] + [(cut, experts) for cut in _cuts(spec)]
        at = bisect.bisect_left(steps, True, key=fits)
        return split(*steps[at]) if at < len(steps) else None

    if setting != "auto":
        if obstacle:
            raise MachineError(f"{obstacle[0]}, so no part of {name} can be offloaded.", obstacle[1])
        return split(0, experts) if setting == "experts" else split(setting, [])
    # Only the weights decide this, so that asking for a larger cache never makes a model slow.
    if gpu.platform == "mps" or card_bytes(spec, sizes.total // ranks, decision, _LEAST_USEFUL) <= free_bytes:
        return decision
    too_large = f"{name} is too large for the {gpu.name}"
    if obstacle:
        note = f"{too_large}. {obstacle[0]}, so no part of it can be offloaded to the CPU."
        return replace(decision, notes=(*decision.notes, note))
    if not (chosen := least_split(settings.limits)):  # not even the head has room
        return decision
    note = f"{too_large}, so the CPU runs {chosen.offload}, which is slower. Set offload to none to refuse that."
    if settings.limits.blocks > _USUAL.blocks and (usual := least_split(_USUAL)) and usual.offload != chosen.offload:
        note += f" With a KV cache for one request of {_USUAL.max_seq_len} tokens, it would run {usual.offload}."
    return replace(chosen, notes=(*decision.notes, note))
