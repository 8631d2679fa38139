"""A plan as `llama plan` prints it, for people and as JSON."""

import itertools
import shlex
from dataclasses import asdict
from typing import Any

from llama_wizard import gpu_kernels, weight_cache
from llama_wizard.files import home
from llama_wizard.providers.reference.model.shares import Share
from llama_wizard.providers.reference.planner.alternatives import Alternative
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


def _cached_bytes(plan: Plan) -> int:
    """What the first start adds to the weight cache."""
    if not plan.caches_weights:
        return 0
    cached = () if plan.machine.name else weight_cache.cached_files()
    label = Share(plan.facts.spec, 0, plan.config.tensor_parallel_size).label(str(plan.storage.scheme))
    is_there = any((file.model, file.scheme) == (plan.config.model, label) for file in cached)
    return 0 if is_there else plan.needs[0].weights_bytes


def _notes(plan: Plan) -> list[str]:
    machine, size, notes = plan.machine, plan.config.tensor_parallel_size, []
    if plan.replicas and plan.replicas.count > 1:
        notes.append(f"This counts {plan.replicas.count} replicas{'. Each has cards like these' * bool(plan.gpu)}.")
    elif plan.gpu and len(machine.gpus) > size:
        notes.append(f"This plan uses {size} of the {len(machine.gpus)} GPUs. tensor_parallel_size sets how many.")
    if size > 1 and not plan.gpu:
        notes.append("Ranks on one CPU take more memory than a single process, and are slower.")
    notes += plan.storage.notes
    if plan.facts.spec.fallback:
        notes.append("Its sizes are rough, since only transformers knows its layers.")
    if plan.free_disk is not None and _cached_bytes(plan) > min(
        free_disk(home()), plan.free_disk - plan.download_bytes
    ):
        notes.append("The disk may have no room for the quantized copy, and every start would then quantize again.")
    return notes


def _need_json(need: Need) -> dict[str, Any]:
    parts = {key: value for key, value in asdict(need).items() if key != "loading_bytes"}
    return {**parts, "loading_peak_bytes": need.loading_peak_bytes, "total_bytes": need.total_bytes}


def plan_json(plan: Plan, alternatives: list[Alternative]) -> dict[str, Any]:
    storage, speed = plan.storage, plan.tokens_per_second
    return {
        "model": plan.config.model,
        "hardware": plan.machine.name,
        "fits": plan.fits,
        "quantization": str(storage.scheme),
        "kv_cache_dtype": storage.cache.replace("e4m3", "fp8"),
        "max_seq_len": plan.limits.max_seq_len,
        "max_batch_size": plan.limits.max_batch_size,
        "tensor_parallel_size": plan.config.tensor_parallel_size,
        "kernel": dict(zip(("decode", "prefill"), plan.kernels, strict=True)),
        "fp8": _fp8_meaning(plan),
        "memory": _need_json(plan.fullest),
        "devices": list(map(_need_json, plan.needs)),
        "disk": {
            "download_bytes": plan.download_bytes,
            "weight_cache_bytes": _cached_bytes(plan),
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


def _memory_rows(plan: Plan, need: Need) -> list[tuple[str, str]]:
    limits, on_card = plan.limits, need.device != "cpu"
    has_ray = bool(plan.replicas and plan.replicas.has_own_cluster)
    has_draft = bool(plan.config.draft_model) and need is plan.needs[0]
    cache = f"{plan.storage.cache.replace('e4m3', 'fp8')}, {limits.max_seq_len} tokens x {limits.max_batch_size}"
    parts = [
        ("Weights", need.weights_bytes, f"{plan.storage.scheme}{', with the draft' * has_draft}"),
        ("Embeddings", need.embedding_bytes, "the part of the table in use"),
        ("KV cache", need.kv_cache_bytes, cache),
        ("Activations", need.activations_bytes, "with graphs and the driver's context" * on_card),
        ("Overhead", need.overhead_bytes, f"Python, torch{', Ray' * has_ray} and the tokenizer"),
        ("Loading", need.loading_peak_bytes * (need.loading_peak_bytes > need.running_bytes), "a peak above their sum"),
    ]
    free = "" if need.free_bytes is None else f"{output.meter(need.share, 12)} of {format_bytes(need.free_bytes)} free"
    parts.append(("Total", need.total_bytes, free))
    return [(f"  {name}", f"{format_bytes(size):>9}  {note}") for name, size, note in parts if size]


def _summary_rows(plan: Plan) -> list[tuple[str, str]]:
    speed = plan.tokens_per_second
    threads = counted(plan.config.threads or plan.machine.threads, "core")
    device = plan.gpu.name if plan.gpu else f"CPU, {threads}{' assumed' * bool(plan.machine.name)}"
    if (size := plan.config.tensor_parallel_size) > 1:
        device += f", split over {size} ranks"
    decode, prefill = plan.kernels
    kernels = decode if prefill == decode else f"{decode} to decode, {prefill} to prefill"
    disk = f"{format_bytes(plan.download_bytes)} to download" if plan.download_bytes else "already downloaded"
    disk += f", {format_bytes(cached)} for a quantized copy" if (cached := _cached_bytes(plan)) else ""
    disk += "" if plan.free_disk is None else f"; {format_bytes(plan.free_disk)} free"
    return [
        ("Model", f"{plan.config.model}, {format_parameters(plan.facts.parameters)} parameters"),
        ("Device", device),
        ("Kernel", kernels),
        ("FP8", _fp8_meaning(plan)),
        ("Disk", disk),
        (
            "Speed",
            f"about {format_speed(speed)} for one stream (an estimate)" if speed else "no estimate",
        ),
    ]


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
        say("It fits.", "bold green")
        return
    say(fit.shortfall(plan), "bold red")
    say("Each of these fits, and the first gives up least:" if alternatives else "Nothing smaller fits either.")
    sizes = [f"  {format_bytes(each.plan.needs[0].total_bytes):>9}" for each in alternatives]
    flags = [shlex.join(fit.as_flags(each.changes)) for each in alternatives]
    output.print_table(zip(sizes, flags, strict=True))
