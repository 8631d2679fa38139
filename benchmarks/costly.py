"""The costliest requests that a server allows, and some just past its limits, each sent beside a running stream."""

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks.processes import BenchmarkError, say
from benchmarks.traffic import HANG_SECONDS, Call, head_of, send
from llama_wizard.server import bodies, order, reading, sampling

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_HI = [{"role": "user", "content": "Hi"}]
_ROOM = reading.LARGEST_BODY - 1000
_COPIES = 3  # of each request at once: more than the server has threads for them
_IDLE_CONNECTIONS = 200
_SECONDS_BETWEEN_PROBES = 0.05


@dataclass(frozen=True)
class Costly:
    """A request, with the statuses that are right for it."""

    name: str
    path: str
    body: dict[str, Any]
    statuses: tuple[int, ...] = (200,)


def _schema(rules: dict[str, Any]) -> dict[str, Any]:
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": rules}}
    return {"prompt": "Hi", "max_tokens": 4, "response_format": shape}


def _chain_of_references(length: int) -> dict[str, Any]:
    links = {f"d{at}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{at + 1}"}}} for at in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "string"}}, "$ref": "#/$defs/d0"}


def costly_requests(context: int) -> list[Costly]:
    full = [10 + at * 7 % 200 for at in range(context - 1)]
    most_choices = min(order.MOST_PROMPT_SCORES // (21 * len(full)), sampling.MOST_CHOICES)
    echo = {"prompt": full, "echo": True, "logprobs": 20, "max_tokens": 1, "n": most_choices}
    controls = {
        "bad_words": [f"{at} {'never ' * 15}" for at in range(1024)],
        "stop": [f"{at}{'x' * 990}" for at in range(64)],
        "logit_bias": dict.fromkeys(range(200), 1),
    }
    tools = [{"type": "function", "function": {"name": f"tool{at}"}} for at in range(bodies.MOST_TOOLS)]
    brief = {"prompt": "Hi", "max_tokens": 1}
    either = (200, 400)  # by the model's context or the engine's own limits
    return [
        Costly("echo with logprobs", _TEXT, echo),
        Costly("echo with logprobs, streamed", _TEXT, echo | {"stream": True}),
        Costly("echo past its limit", _TEXT, echo | {"prompt": [full] * 2, "n": sampling.MOST_CHOICES}, (400,)),
        Costly("most answers", _TEXT, brief | {"prompt": ["a", "b"], "n": sampling.MOST_CHOICES} | controls),
        Costly("longest text", _TEXT, brief | {"prompt": "1,2," * (_ROOM // 4)}, (400,)),
        Costly("longest text, tokenized", "/tokenize", {"prompt": "1,2," * (_ROOM // 4)}, either),
        Costly("longest word, tokenized", "/tokenize", {"prompt": "a" * _ROOM}, either),
        Costly("most tokens", "/detokenize", {"tokens": [50] * (reading.MOST_VALUES - 10)}, either),
        Costly("most messages", _CHAT, {"messages": _HI * bodies.MOST_MESSAGES}, (400,)),
        Costly("most tools", _CHAT, {"messages": _HI, "tools": tools, "max_tokens": 1}, either),
        Costly("most arrays", _TEXT, brief | {"metadata": {"a": [[]] * (reading.MOST_CONTAINERS - 10)}}),
        Costly("too many arrays", _TEXT, brief | {"metadata": {"a": [[]] * (_ROOM // 3)}}, (400,)),
        Costly("most half emoji", _TEXT, brief | {"user": "\ud83d" * (_ROOM // 6)}),
        Costly("chain of references", _TEXT, _schema(_chain_of_references(5000)), either),
        Costly("wide enum", _TEXT, _schema({"enum": [f"value {at}" for at in range(100_000)]}), either),
        Costly("long array", _TEXT, _schema({"type": "array", "minItems": 10**7}), either),
        Costly("hard pattern", _TEXT, _schema({"type": "string", "pattern": "^(.*a.{999}){999}$"}), either),
    ]


class _Watch:
    """A stream and health checks that run beside a costly request, and the longest that each had to wait."""

    def __init__(self, port: int, context: int, server: psutil.Process, cap: int) -> None:
        self._port = port
        self._context = context
        self._server = server
        self._cap = cap
        self.is_streaming = asyncio.Event()
        self.longest_pause = 0.0
        self.slowest_health = 0.0
        self.peak_bytes = 0
        self._last_piece: float | None = None

    def note_pause(self) -> None:
        if self._last_piece is not None:
            self.longest_pause = max(self.longest_pause, time.perf_counter() - self._last_piece)

    async def stream(self) -> None:
        options = {"prompt": [50], "max_tokens": self._context, "ignore_eos": True, "temperature": 1, "stream": True}
        call = Call("whole", _TEXT, json.dumps(options).encode())
        while True:
            self._last_piece = None  # the wait for a place in the batch is no stall
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
            try:
                writer.write(head_of(call) + call.body)
                while piece := await reader.read(2**16):
                    if b'{"error":' in piece:
                        raise BenchmarkError(f"The stream beside a costly request failed: {piece[-200:]!r}")
                    if b"data: " in piece:
                        self.note_pause()
                        self._last_piece = time.perf_counter()
                        self.is_streaming.set()
            finally:
                writer.close()

    async def check_health(self) -> None:
        while True:
            started = time.perf_counter()
            if (status := (await send(self._port, Call("whole", "/health", b"")))[0]) != 200:
                raise BenchmarkError(f"/health gave {status} beside a costly request.")
            self.slowest_health = max(self.slowest_health, time.perf_counter() - started)
            await asyncio.sleep(_SECONDS_BETWEEN_PROBES)

    async def cap_memory(self) -> None:
        while True:
            self.peak_bytes = max(self.peak_bytes, self._server.memory_info().rss)
            if self.peak_bytes > self._cap:
                self._server.kill()
                raise BenchmarkError(f"The server passed its cap of {self._cap // 2**20} MiB, and was killed.")
            await asyncio.sleep(_SECONDS_BETWEEN_PROBES)


async def _send_beside(watch: _Watch, port: int, costly: Costly) -> dict[str, Any]:
    call = Call("whole", costly.path, json.dumps(costly.body, separators=(",", ":")).encode())
    async with asyncio.TaskGroup() as tasks:
        watchers = [tasks.create_task(each()) for each in (watch.stream, watch.check_health, watch.cap_memory)]
        await asyncio.wait_for(watch.is_streaming.wait(), HANG_SECONDS)
        started = time.perf_counter()
        replies = await asyncio.gather(*(send(port, call) for _ in range(_COPIES)))
        watch.note_pause()
        for watcher in watchers:
            watcher.cancel()
    # Several at once may pass the memory budget, which refuses some of them.
    answered = [(status, reply) for status, reply in replies if b"rate_limit_exceeded" not in reply[-500:]]
    is_right = all(
        status in costly.statuses and (status != 200 or b'{"error":' not in reply) for status, reply in answered
    )
    return {
        "statuses": [status for status, _ in replies],
        "is_right": bool(answered) and is_right,
        "seconds": round(time.perf_counter() - started, 2),
        "longest_pause": round(watch.longest_pause, 2),
        "slowest_health": round(watch.slowest_health, 2),
        "peak_bytes": watch.peak_bytes,
    }


async def send_costly(port: int, context: int, server: psutil.Process, headroom: int) -> dict[str, Any]:
    """The server is killed if it grows by more than `headroom` bytes. Unfinished requests stay open throughout."""
    cap = server.memory_info().rss + headroom
    idle = [(await asyncio.open_connection("127.0.0.1", port))[1] for _ in range(_IDLE_CONNECTIONS)]
    for writer in idle:
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n{")
    report = {}
    try:
        for costly in costly_requests(context):
            say(f"Costly request: {costly.name}")
            try:
                report[costly.name] = await _send_beside(_Watch(port, context, server, cap), port, costly)
            except ExceptionGroup as errors:
                raise BenchmarkError(f"{costly.name}: {errors.exceptions[0]!r}") from errors
    finally:
        for writer in idle:
            with suppress(OSError):
                writer.close()
    return report
