"""Loads a real server with mixed traffic and the costliest requests, and compares its throughput with the engine's.

    python -m benchmarks.load
    python -m benchmarks.load --pool-share 0.25

Prints JSON, and exits with 1 if a target is missed. The timed targets need an otherwise idle machine.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.costly import send_costly
from benchmarks.engines.client import wait_until_ready
from benchmarks.processes import BenchmarkError, free_port, running, say
from benchmarks.traffic import Call, fault_in, mixed_calls, send

LEAST_THROUGHPUT = 0.9
MOST_GROWTH = 0.03
LONGEST_PAUSE = 3.0  # seconds between two pieces of a stream, beside a costly request
SLOWEST_HEALTH = 1.0  # seconds
_PROMPT_TOKENS = 4
_ANSWER_TOKENS = 32
_ASKED_AGAIN = 3  # of a crowd's answers


def _metrics(port: int) -> dict[str, float]:
    _, reply = asyncio.run(send(port, Call("whole", "/metrics", b"")))
    return {name: float(value) for name, value in re.findall(r"^llama_wizard_(\S+) (\S+)$", reply.decode(), re.M)}


async def _soak(port: int, server: psutil.Process, calls: list[Call], clients: int) -> dict[str, Any]:
    waiting, resident = iter(calls), []
    statuses: Counter[str] = Counter()
    faults: Counter[str] = Counter()

    async def client() -> None:
        for call in waiting:
            try:
                status, reply = await send(port, call)
                statuses[f"{call.kind} {status or 'unanswered'}"] += 1
                if fault := fault_in(call, status, reply):
                    faults[fault] += 1
            except OSError as error:
                faults["a request hung" if isinstance(error, TimeoutError) else f"a connection failed: {error}"] += 1
                return
            resident.append(server.memory_info().rss)
            if len(resident) % 200 == 0:
                say(f"{len(resident)} of {len(calls)} requests")

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    # The first quarter fills the KV cache and builds the grammar's index.
    quarter = max(len(resident) // 4, 1)
    early, late = (statistics.median(part or [0]) for part in (resident[quarter : 2 * quarter], resident[-quarter:]))
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "statuses": dict(sorted(statuses.items())),
        "faults": dict(faults),
        "resident_bytes": {"second_quarter": int(early), "last_quarter": int(late)},
    }


def _settled_metrics(port: int) -> dict[str, float]:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        metrics = _metrics(port)
        if not (metrics["kv_blocks_used"] or metrics["answers_under_way"]):
            break
        time.sleep(0.1)
    return metrics


async def _crowd(port: int, settings: dict[str, Any]) -> list[bool]:
    """Outgrows the pool with long answers. Says of the youngest, which are preempted, if each is the same alone."""
    places = settings["max_batch_size"]
    length = min(2 * settings["kv_cache_tokens"] // places, settings["max_seq_len"] - 1)

    async def text(seed: int) -> str:
        options = {"prompt": [10 + seed % 200], "seed": seed, "max_tokens": length, "ignore_eos": True}
        call = Call("whole", "/v1/completions", json.dumps(options | {"temperature": 1}).encode())
        status, reply = await send(port, call)
        if fault := fault_in(call, status, reply):
            raise BenchmarkError(fault)
        return str(json.loads(reply.partition(b"\r\n\r\n")[2])["choices"][0]["text"])

    together = await asyncio.gather(*map(text, range(places)))
    return [await text(seed) == together[seed] for seed in range(places)[-_ASKED_AGAIN:]]


def _with_pool(settings: dict[str, Any], share: float) -> dict[str, Any]:
    """A pool holds at least one context."""
    context, places = settings["max_seq_len"], settings["max_batch_size"]
    return settings if share == 1 else settings | {"kv_cache_tokens": max(int(share * context * places), context)}


async def _through_http(port: int, prompts: list[list[int]]) -> None:
    options = {"max_tokens": _ANSWER_TOKENS, "temperature": 1, "ignore_eos": True, "stream": True}
    bodies = (json.dumps({"prompt": prompt, "seed": seed, **options}).encode() for seed, prompt in enumerate(prompts))
    calls = [Call("whole", "/v1/completions", body) for body in bodies]
    for call, answer in zip(calls, await asyncio.gather(*(send(port, call) for call in calls)), strict=True):
        if fault := fault_in(call, *answer):
            raise BenchmarkError(fault)


def _throughput(port: int, settings: dict[str, Any], clients: int, rounds: int) -> dict[str, Any]:
    """Both do the same work in turns, so that a change in the machine's speed falls on both."""
    from llama_wizard.generation import Sampling
    from llama_wizard.providers.reference.assembly import assemble
    from llama_wizard.providers.reference.config import ReferenceConfig
    from llama_wizard.providers.reference.engine.loop import Engine
    from llama_wizard.providers.reference.engine.speculation import Speculator
    from llama_wizard.providers.registry import LoggingReporter

    parts = assemble(ReferenceConfig(**settings), LoggingReporter())
    engine, chance = Engine(parts.loaded, parts.limits, speculator=Speculator()), random.Random(0)

    def bare(prompts: list[list[int]]) -> None:
        for seed, prompt in enumerate(prompts):
            sampling = Sampling(max_tokens=_ANSWER_TOKENS, temperature=1, seed=seed)
            engine.add(prompt, sampling.over(parts.text.defaults))
        while engine.has_work:
            engine.step()

    ways = {"engine": bare, "http": lambda prompts: asyncio.run(_through_http(port, prompts))}
    rates: dict[str, list[float]] = {way: [] for way in ways}
    bare([[5, 6]] * parts.limits.max_batch_size)  # the server is warm already
    for number in range(rounds):
        say(f"Throughput, round {number + 1} of {rounds}")
        prompts = [[chance.randrange(10, 250) for _ in range(_PROMPT_TOKENS)] for _ in range(clients)]
        for way in sorted(ways, reverse=number % 2 == 1):
            started = time.perf_counter()
            ways[way](prompts)
            rates[way].append(round(clients * _ANSWER_TOKENS / (time.perf_counter() - started), 1))
    ratios = [http / own for http, own in zip(rates["http"], rates["engine"], strict=True)]
    return {"tokens_per_second": rates, "ratio": round(statistics.median(ratios), 3)}


def verdicts(report: dict[str, Any]) -> dict[str, bool | None]:
    """Whether each target is met. None stands for one whose part of the run was left out."""
    resident = report["resident_bytes"]
    ratio = report.get("ratio")

    def all_costly(holds: Callable[[dict[str, Any]], bool]) -> bool | None:
        return all(map(holds, report["costly"].values())) if "costly" in report else None

    pooled = {}
    if "same_alone" in report:
        pooled["a full pool preempts, and changes no answer"] = report["preemptions"] > 0 and all(report["same_alone"])
    return {
        "every request is answered as it should be": not report["faults"],
        "the server logs no failure": not report["logged_failures"],
        "every KV block is free": not (report["kv_blocks_used"] or report["answers_under_way"]),
        "memory is flat": resident["last_quarter"] <= resident["second_quarter"] * (1 + MOST_GROWTH),
        "every costly request gets its right status": all_costly(lambda each: each["is_right"]),
        "no stream stalls": all_costly(lambda each: each["longest_pause"] <= LONGEST_PAUSE),
        "health checks are prompt": all_costly(lambda each: each["slowest_health"] <= SLOWEST_HEALTH),
        "HTTP keeps the engine's throughput": None if ratio is None else ratio >= LEAST_THROUGHPUT,
        **pooled,
    }


@contextmanager
def _serving(settings: dict[str, Any], log: Path) -> Iterator[tuple[int, psutil.Process]]:
    port = free_port()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if name != "model"]
    with running(
        [sys.executable, "-m", "llama_wizard", "serve", settings["model"], "--port", port, *flags], log
    ) as run:
        wait_until_ready(f"http://127.0.0.1:{port}/health", run, log)
        yield port, psutil.Process(run.pid)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--max-batch-size", type=int, default=16)
    parser.add_argument("--context", type=int, default=256, help="for the mixed traffic")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5, help="of the throughput comparison; 0 leaves it out")
    parser.add_argument("--costly-context", type=int, default=1024, help="for the costly requests; 0 leaves them out")
    parser.add_argument("--headroom", type=int, default=1024, help="the MiB that costly requests may add to the server")
    parser.add_argument("--pool-share", type=float, default=1, help="the KV cache, as a share of a context for each")
    options = parser.parse_args()
    if not 0 < options.pool_share <= 1:
        parser.error("--pool-share must be above 0, and at most 1")
    settings = {"model": options.model, "max_seq_len": options.context, "max_batch_size": options.max_batch_size}
    settings |= {"threads": options.threads} if options.threads else {}
    roomy = _with_pool(settings | {"max_seq_len": options.costly_context, "max_batch_size": 4}, options.pool_share)
    settings = _with_pool(settings, options.pool_share)

    with tempfile.TemporaryDirectory() as folder:
        with _serving(settings, Path(folder, "mixed.log")) as (port, server):
            calls = mixed_calls(options.requests, options.model)
            report = asyncio.run(_soak(port, server, calls, options.clients))
            if "kv_cache_tokens" in settings:
                say("A crowd that outgrows the pool")
                report["same_alone"] = asyncio.run(_crowd(port, settings))
            metrics = _settled_metrics(port)
            report |= {name: int(metrics[name]) for name in ("kv_blocks", "kv_blocks_used", "answers_under_way")}
            report["preemptions"] = int(metrics["preemptions_total"])
            report["cancelled_answers"] = int(metrics['answers_total{outcome="cancelled"}'])
            if options.rounds:
                report |= _throughput(port, settings, options.clients, options.rounds)
        if context := options.costly_context:
            with _serving(roomy, Path(folder, "costly.log")) as (port, server):
                report["costly"] = asyncio.run(send_costly(port, context, server, options.headroom * 2**20))
        logs = "".join(log.read_text() for log in Path(folder).iterdir())
        report["logged_failures"] = len(re.findall("Traceback|A request failed", logs))
    report["missed"] = [target for target, is_met in verdicts(report).items() if is_met is False]
    report["not_measured"] = [target for target, is_met in verdicts(report).items() if is_met is None]
    print(json.dumps(report, indent=2))
    return 1 if report["missed"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(str(error))
