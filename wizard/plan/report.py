"""A plan as `llama plan` prints it, for people and as JSON."""

import itertools
import shlex
from dataclasses import asdict
from typing import Any

from llama_wizard import footprint, gpu_kernels
from llama_wizard.files import home
from llama_wizard.model_names import catalogue_entry
from llama_wizard.providers.reference.fallback.estimate import unquantized_experts_note
from llama_wizard.providers.reference.planner.alternatives import Alternative
from llama_wizard.providers.reference.planner.copies import smaller_download
from llama_wizard.providers.reference.planner.needs import Need
from llama_wizard.providers.reference.planner.plan import Plan, free_disk
from llama_wizard.units import counted, format_bytes, format_parameters, format_speed
from llama_wizard.wizard import output
from llama_wizard.wizard.plan import fit


def _fp8_meaning(plan: Plan) -> str:
    if plan.gpu and plan.gpu.has_fp8_cores:
        tokens = gpu_kernels.FP8_CORES_FROM_TOKENS
        return f"tensor cores for steps of {tokens} tokens or more, and weight-only for smaller ones"
    if plan.gpu is None and plan.machine.cpu_kernel is None:
        return "unavailable without the C kernels, so weights are held in 16 bits"
    return f"weight-only: this {'GPU' if plan.gpu else 'processor'} reads 8-bit weights and computes in wider floats"


def _notes(plan: Plan) -> list[str]:
    machine, size, notes = plan.machine, plan.config.tensor_parallel_size, []
    if plan.replicas and plan.replicas.count > 1:
        notes.append(f"This counts {plan.replicas.count} replicas{'. Each has cards like these' * bool(plan.gpu)}.")
    elif plan.gpu and len(machine.gpus) > size:
        notes.append(f"This plan uses {size} of the {len(machine.gpus)} GPUs. tensor_parallel_size sets how many.")
    if size > 1 and not plan.gpu:
        notes.append("Ranks on one CPU take more memory than a single process, and are slower.")
    notes += plan.decision.notes
    if plan.facts.spec.fallback:
        notes.append("Its sizes are rough, since only transformers knows its layers.")
    if plan.facts.stored_as.is_mostly_experts and plan.decision.scheme.is_quantized:
        notes.append(unquantized_experts_note(plan.config.model, plan.decision))
    if missing := plan.missing_files:
        notes.append(f"The folder has no {missing}, so the model can't start until you copy its files there.")
    notes += filter(None, [smaller_download(plan)])
    entry = catalogue_entry(plan.config.model)
    if entry and entry.copies and plan.download_bytes:
        notes.append(f"Its publisher's quantized copies are smaller downloads: {', '.join(entry.copies)}.")
    if plan.free_disk is not None and plan.weight_cache_bytes > min(
        free_disk(home()), plan.free_disk - plan.download_bytes
    ):
        notes.append("The disk may have no room for the quantized copy, and every start would then quantize again.")
    return notes


def _need_json(need: Need) -> dict[str, Any]:
    parts = {key: value for key, value in asdict(need).items() if key != "loading_bytes"}
    return {**parts, "loading_peak_bytes": need.loading_peak_bytes, "total_bytes": need.total_bytes}


def _offload_json(plan: Plan) -> dict[str, Any] | None:
    if not (offload := plan.offload):
        return None
    return {
        "layers": offload.layers,
        "expert_layers": len(offload.expert_layers),
        "weights_bytes": offload.weights_bytes,
    }


def plan_json(plan: Plan, alternatives: list[Alternative]) -> dict[str, Any]:
    decision, speed = plan.decision, plan.tokens_per_second
    return {
        "model": plan.config.model,
        "hardware": plan.machine.name,
        "fits": plan.fits,
        "quantization": plan.quantization,
        "parameters": plan.facts.parameters,
        "active_weights_bytes": None if plan.facts.foreign else plan.facts.weights(decision).active,
        "missing_files": plan.missing_files,
        "kv_cache_dtype": decision.cache.replace("e4m3", "fp8"),
        "max_seq_len": plan.limits.max_seq_len,
        "max_batch_size": plan.limits.max_batch_size,
        "kv_cache_tokens": plan.limits.kv_cache_tokens,
        "tensor_parallel_size": plan.config.tensor_parallel_size,
        "offload": _offload_json(plan),
        "kernel": dict(zip(("decode", "prefill"), plan.kernels, strict=True)),
        "fp8": _fp8_meaning(plan),
        "memory": _need_json(plan.fullest),
        "devices": list(map(_need_json, plan.needs)),
        "disk": {
            "download_bytes": plan.download_bytes,
            "weight_cache_bytes": plan.weight_cache_bytes,
            "free_bytes": plan.free_disk,
        },
        "estimated_decode_tokens_per_second": speed and round(speed, 1),
        "notes": _notes(plan),
        "alternatives": [
            {
                "changes": each.changes,
                "flags": fit.as_flags(each.changes),
                "total_bytes": each.plan.needs[0].total_bytes,
            }
            for each in alternatives
        ],
    }


def _cache_note(plan: Plan) -> str:
    limits, state = plan.limits, footprint.state_of(plan.facts.spec)
    size = f"{limits.max_seq_len} tokens x {limits.max_batch_size}"
    if limits.kv_cache_tokens:
        size = f"{limits.kv_cache_tokens} tokens shared by {counted(limits.max_batch_size, 'request')}"
    windows = f"; sliding layers keep {state.window}" if 0 < state.window < limits.max_seq_len else ""
    return f"{plan.decision.cache.replace('e4m3', 'fp8')}, {size}{windows}"


def _weights_note(plan: Plan, need: Need) -> str:
    notes = [plan.quantization]
    if plan.config.draft_model and need is plan.needs[0]:
        notes.append("with the draft")
    if plan.offload:
        notes.append(str(plan.offload) if need.device == "cpu" else "all that is not offloaded")
    elif plan.facts.has_experts and not plan.facts.foreign:
        notes.append(f"of which a token reads {format_bytes(plan.facts.weights(plan.decision).active)}")
    return ", ".join(notes)


def _memory_rows(plan: Plan, need: Need) -> list[tuple[str, str]]:
    on_card = need.device != "cpu"
    has_ray = bool(plan.replicas and plan.replicas.has_own_cluster)
    programs = ["Python", None if plan.is_warm else "torch", "Ray" if has_ray else None]
    parts = [
        ("Weights", need.weights_bytes, _weights_note(plan, need)),
        ("Embeddings", need.embedding_bytes, "the table, as it is stored"),
        ("KV cache", need.kv_cache_bytes, _cache_note(plan)),
        ("State", need.recurrent_state_bytes, "of the recurrent layers, with snapshots for reuse"),
        ("Activations", need.activations_bytes, "with graphs and the driver's context" * on_card),
        ("Overhead", need.overhead_bytes, f"{', '.join(filter(None, programs))} and the tokenizer"),
        ("Loading", need.loading_peak_bytes * (need.loading_peak_bytes > need.running_bytes), "a peak above their sum"),
    ]
    free = "" if need.free_bytes is None else f"{output.meter(need.share, 12)} of {format_bytes(need.free_bytes)} free"
    parts.append(("Total", need.total_bytes, free))
    return [(f"  {name}", f"{format_bytes(size):>9}  {note}") for name, size, note in parts if size]


def _summary_rows(plan: Plan) -> list[tuple[str, str]]:
    speed = plan.tokens_per_second
    threads = counted(plan.config.threads or plan.machine.threads, "core")
    cpu = f"CPU, {threads}{' assumed' * bool(plan.machine.name)}"
    device = plan.gpu.name if plan.gpu else cpu
    if (size := plan.config.tensor_parallel_size) > 1:
        device += f", split over {size} ranks"
    decode, prefill = plan.kernels
    kernels = decode if prefill == decode else f"{decode} to decode, {prefill} to prefill"
    disk = f"{format_bytes(plan.download_bytes)} to download" if plan.download_bytes else "already downloaded"
    if plan.facts.lacks_weights:
        disk = f"about {format_bytes(plan.facts.download_bytes)} of weights to add"
    disk += f", {format_bytes(cached)} for a quantized copy" if (cached := plan.weight_cache_bytes) else ""
    disk += "" if plan.free_disk is None else f"; {format_bytes(plan.free_disk)} free"
    parameters = f"{format_parameters(plan.facts.parameters)} parameters"
    if plan.facts.has_experts:
        parameters += f" ({format_parameters(footprint.active_parameters(plan.facts.spec))} active)"
    return [
        ("Model", f"{plan.config.model}, {parameters}"),
        ("Device", device),
        *([("Offload", f"{plan.offload} on the {cpu}")] if plan.offload else []),
        ("Kernel", kernels),
        ("FP8", _fp8_meaning(plan)),
        ("Disk", disk),
        (
            "Speed",
            f"about {format_speed(speed)} for one stream (an estimate)" if speed else "no estimate",
        ),
    ]


def _verdict(plan: Plan) -> str:
    if not plan.offload:
        return "It fits."
    if (host := plan.needs[-1]).free_bytes is None:
        return f"It fits by offloading, if {format_bytes(host.total_bytes)} of system memory is free."
    return "It fits by offloading."


def print_plan(plan: Plan, alternatives: list[Alternative]) -> None:
    def say(text: str = "", style: str = "") -> None:
        output.say(text, style, to=output.results)

    output.print_table(_summary_rows(plan))
    for rows, alike in itertools.groupby(plan.needs, lambda need: _memory_rows(plan, need)):
        first, *others = (need.device for need in alike)
        devices = f"each of {first} to {others[-1]}" if others else first
        say()
        say("System memory" if first == "cpu" else f"Memory of {devices}", "bold")
        output.print_table(rows)
    say()
    for note in _notes(plan):
        say(note, "yellow")
    if plan.fits:
        say(_verdict(plan), "bold green")
        if not alternatives:
            return
        say("Each of these runs wholly on GPUs, which is faster:")
    else:
        say(fit.shortfall(plan), "bold red")
        say("Each of these fits, and the first gives up least:" if alternatives else "Nothing smaller fits either.")
    sizes = [f"  {format_bytes(each.plan.needs[0].total_bytes):>9}" for each in alternatives]
    flags = [shlex.join(fit.as_flags(each.changes)) for each in alternatives]
    output.print_table(zip(sizes, flags, strict=True))
