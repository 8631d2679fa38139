"""Every card's facts and kernels, for `llama doctor`."""

from dataclasses import replace

import torch

from llama_wizard import hardware
from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.architecture.mixers import DeltaNetSpec
from llama_wizard.architecture.spec import LayerSpec
from llama_wizard.errors import UserError
from llama_wizard.providers.reference.kernels.choose import make_backend, open_card
from llama_wizard.providers.reference.kernels.gpu import facts
from llama_wizard.providers.reference.kernels.gpu.checks import Check, Findings, describe_error
from llama_wizard.providers.reference.kernels.machine import find_device
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.loading.synthetic import decide_for, llama_spec, random_model
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.decision import Device, Settings
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import DTYPES
from llama_wizard.schemes import DEFAULT_INT4, DEFAULT_INT8, Scheme
from llama_wizard.units import counted

__all__ = ["Check", "check_devices"]

SCHEMES = [Scheme("e4m3"), Scheme("e4m3", "block"), Scheme("e5m2"), DEFAULT_INT8, DEFAULT_INT4]
_READ_BYTES = 2**30
_LIMITS = Limits(64, 1, prefill_tokens=64)
# Every matrix is 256 columns wide, so that they share their compiled kernels.
_CONFIG = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def _spec_for(scheme: Scheme) -> ModelSpec:
    """A Llama. For the first scheme it also has a recurrent layer with experts, which bring the remaining kernels."""
    llama = llama_spec(_CONFIG)
    hybrid = LayerSpec(
        mixer=DeltaNetSpec(key_heads=1, value_heads=1, key_dim=32, value_dim=32, taps=4),
        experts=ExpertsSpec(count=2, active=2, width=256),  # both are chosen, so rounding can't change the routing
    )
    return replace(llama, layers=(*llama.layers, hybrid)) if scheme == SCHEMES[0] else llama


def _check_scheme(device: Device, scheme: Scheme) -> list[Check]:
    spec = _spec_for(scheme)
    wants_fp8_cache = scheme == SCHEMES[0] and device.name != "mps"
    settings = Settings(limits=_LIMITS, scheme=scheme, kv_cache_format="e4m3" if wants_fp8_cache else None)
    decision = decide_for(spec, settings, device)
    notes = list(decision.notes)
    backend = make_backend(decision, 1, notes.append)
    setbacks = [Check(device.name, "kernel choice", False, note) for note in notes]
    loaded = random_model(spec, decision, backend, _LIMITS)

    # Whatever was chosen must also agree as a whole with plain torch.
    plain = random_model(spec, decision, TorchBackend(backend.device, DTYPES[decision.half]), _LIMITS)
    batch, findings = Batch([Span.alone(list(range(9)), 0, 9, _LIMITS.capacity(loaded.state))]), Findings(device.name)
    expected = torch.tensor(plain.forward(batch))
    findings.agrees(f"whole model, {scheme}", lambda: torch.tensor(loaded.forward(batch)), expected, 0.2)
    return [*setbacks, *(backend.checks if isinstance(backend, TorchBackend) else []), *findings.checks()]


def check_device(device: Device) -> list[Check]:
    """A row for each kernel: its first failure, if it had one."""
    table: dict[str, Check] = {}
    for scheme in SCHEMES:
        try:
            checks = _check_scheme(device, scheme)
        except (UserError, RuntimeError, TypeError, MemoryError) as error:
            checks = [Check(device.name, f"whole model, {scheme}", False, str(error).partition("\n")[0])]
        for check in checks:
            if table.setdefault(check.kernel, check).passed:
                table[check.kernel] = check
    return list(table.values())


def _card_facts(device: Device) -> list[Check]:
    if not device.gpu or device.name == "mps":
        return []
    card = torch.device(device.name)
    try:
        found = facts.of_card(card)
        found["GB/s read"] = round(facts.read_bandwidth(card, min(_READ_BYTES, device.gpu.free_bytes // 8 * 4)) / 1e9)
    except RuntimeError as error:
        return [Check(device.name, "torch", False, describe_error(error))]
    return [Check(device.name, name, True, str(value)) for name, value in found.items()]


def _tile_timings(device: Device) -> list[Check]:
    """From every model that has started on this kind of card, not only the tiny ones that are checked here."""
    decision = decide_for(llama_spec(_CONFIG), Settings(limits=_LIMITS, scheme=SCHEMES[0]), device)
    if decision.backend != "triton":
        return []
    from llama_wizard.providers.reference.kernels.gpu.tuning import Tuner

    tuner = Tuner(open_card(decision))
    ratios = tuner.against_library().values()
    lead = f"ours beat the library's in {sum(ratio < 1 for ratio in ratios)} of {counted(len(ratios), 'product')}"
    return [Check(device.name, "tiles", True, f"{lead}, as timed in {tuner.path}")]


def check_devices() -> list[Check]:
    """Empty on a machine with no GPU."""
    if torch.backends.mps.is_available():
        names = ["mps"]
    else:
        names = [f"cuda:{index}" for index in range(torch.cuda.device_count() or len(hardware.gpus()[:1]))]
    checks = []
    for name in names:
        try:
            device = find_device(name)
            checks += [*_card_facts(device), *check_device(device), *_tile_timings(device)]
        except UserError as error:
            checks.append(Check(name, "torch", False, str(error)))
    return checks
