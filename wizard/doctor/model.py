"""Starts a model, and compares its memory and speed with the plan."""

import queue
import random
import time
from dataclasses import replace

import psutil

from llama_wizard import hardware
from llama_wizard.distributions.config import Distribution
from llama_wizard.errors import BadInputError
from llama_wizard.generation import Chunk, Request, Sampling
from llama_wizard.providers.embeddings import try_encoder
from llama_wizard.providers.protocol import Provider
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.planner.alternatives import find_alternatives
from llama_wizard.providers.reference.planner.plan import Plan
from llama_wizard.units import format_bytes
from llama_wizard.wizard import output
from llama_wizard.wizard.actions.running import pid_of, running
from llama_wizard.wizard.doctor import behaviour
from llama_wizard.wizard.doctor.findings import Comparison, Figures, Finding, Report
from llama_wizard.wizard.plan import fit

_SAMPLE_TOKENS = 250
_QUICK_SECONDS = 30
_TOLERANCE = 0.1


def _measure_memory(provider: Provider, plan: Plan) -> int | None:
    if plan.gpu is None or plan.gpu.platform == "mps":
        if not (pid := pid_of(provider)):
            return None
        ranks = psutil.Process(pid).children() if plan.config.tensor_parallel_size > 1 else []
        return sum(hardware.peak_resident_bytes(each) or 0 for each in (pid, *(rank.pid for rank in ranks))) or None
    index = next(at for at, gpu in enumerate(plan.machine.gpus) if gpu is plan.gpu)  # two idle cards compare equal
    # torch keeps what it has once taken, so what has gone from the card is the peak.
    return plan.gpu.free_bytes - hardware.gpus()[index].free_bytes


def _read_prompts(provider: Provider, plan: Plan, count: int, length: int) -> float:
    """The seconds that `count` prompts take together. They are random, so that none reuses another's cache."""
    events: queue.SimpleQueue[Chunk | Exception] = queue.SimpleQueue()
    vocabulary, rng, started = range(plan.facts.spec.vocab_size), random.Random(length), time.perf_counter()
    for _ in range(count):
        provider.submit(Request(rng.choices(vocabulary, k=length), Sampling(max_tokens=1)), events.put)
    while count:
        if isinstance(event := events.get(), Exception):
            raise event
        count -= bool(event.finish_reason)
    return time.perf_counter() - started


def _fill_cache(provider: Provider, plan: Plan, wanted: bool | None) -> bool:
    """Returns whether the whole cache now takes memory. On a card it does so from the start."""
    length, batch = plan.limits.max_seq_len, plan.limits.max_batch_size
    seconds = _read_prompts(provider, plan, 1, _SAMPLE_TOKENS) * length * batch / _SAMPLE_TOKENS
    if wanted is False or (wanted is None and seconds > _QUICK_SECONDS):
        return plan.gpu is not None
    output.say(f"Filling the KV cache with {length * batch} tokens...", "dim")
    _read_prompts(provider, plan, batch, length - 1)
    return True


def _judge_memory(predicted: int, measured: int | None, is_full: bool) -> Finding:
    if measured is None:
        return Finding("Memory", "skip", "The memory of the model's process can't be read from here.")
    state = "full" if is_full else "nearly empty. `--fill-cache` fills it"
    detail = f"The plan is {predicted / max(measured, 1) - 1:+.1%} from the measured peak, with the KV cache {state}."
    if measured > predicted * (1 + _TOLERANCE):
        return Finding("Memory", "warn", f"{detail} Leave {format_bytes(measured - predicted)} more free than it says.")
    return Finding("Memory", "ok", detail)


def _plan(distribution: Distribution) -> Plan | None:
    if type(distribution.provider) is not ReferenceConfig:  # ray and vllm hold the model in other processes
        return None
    if distribution.provider.encoder():
        return None
    planner = fit.planner_for(distribution)
    plan = planner.plan(distribution.provider)
    if not plan.fits:
        raise fit.refusal(plan, find_alternatives(planner, plan), can_force=False)
    if plan.limits.max_seq_len < (shortest := behaviour.SHORTEST_CONTEXT):
        raise BadInputError("max_seq_len is too short for the checks.", f"Use `--max-seq-len {shortest}` or more.")
    return plan


def examine(distribution: Distribution, fill_cache: bool | None) -> Report:
    plan = _plan(distribution)
    with running(distribution, attach=False) as provider:
        if task := provider.info.task:
            try_encoder(provider, task)
            return Report([Finding("Model", "ok", f"It can {task}.")])
        output.say("Checking its answers...", "dim")
        findings, speed = [behaviour.check_template(provider)], None
        if findings[0].status != "fail":
            story = behaviour.timed_story(provider)
            findings += [behaviour.check_end_tokens(provider), behaviour.check_streaming(story)]
            speed = story.tokens_per_second
        if plan is None:
            return Report(findings, Comparison(Figures(None, None), Figures(None, speed), kv_cache_full=False))
        is_full = _fill_cache(provider, plan, fill_cache)
        memory = _measure_memory(provider, plan)
    need = plan.needs[0]
    if not is_full:
        used = min(2 * _SAMPLE_TOKENS / (plan.limits.max_seq_len * plan.limits.max_batch_size), 1)
        need = replace(need, kv_cache_bytes=int(need.kv_cache_bytes * used))
    comparison = Comparison(Figures(need.total_bytes, plan.tokens_per_second), Figures(memory, speed), is_full)
    return Report([*findings, _judge_memory(need.total_bytes, memory, is_full)], comparison)
