"""A seeded mix of requests, and a client light enough to share two cores with the server."""

import asyncio
import json
import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

HANG_SECONDS = 120
_TOPICS = ("rivers", "bread", "chess", "the moon", "trains", "bees", "glass", "music")
_SCHEMA = {"type": "object", "properties": {"good": {"type": "boolean"}}, "required": ["good"]}
_TOOL = {"type": "function", "function": {"name": "rate", "parameters": _SCHEMA}}
_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_MALFORMED = (
    (_TEXT, b'{"prompt": "a", '),
    (_TEXT, b"[" * 5000),
    (_TEXT, b'{"prompt": "\xff"}'),
    (_TEXT, b'{"prompt": [99999999]}'),
    (_TEXT, b'{"prompt": "a", "n": 100000}'),
    (_TEXT, b'{"prompt": "a", "temperature": -1, "stream": true}'),
    (_TEXT, b'{"prompt": ["a", []], "max_tokens": 100}'),
    (_TEXT, json.dumps({"prompt": "word " * 2000}).encode()),
    (_CHAT, b'{"messages": [{"role": "wizard", "content": "a"}]}'),
    (_CHAT, b'{"messages": [{"role": "user", "content": "a"}], "audio": {}}'),
    (_TEXT, b'{"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}}'),
    ("/v2/models/absent/generate", b'{"text_input": "a"}'),
)


@dataclass(frozen=True)
class Call:
    """One HTTP request, and how its client behaves."""

    kind: Literal["whole", "dropped", "malformed"]
    path: str
    body: bytes
    patience: float | None = None  # a dropped call leaves after this many seconds, or else at its first token


def _good_request(chance: random.Random, model: str) -> tuple[str, dict[str, Any]]:
    topic = chance.choice(_TOPICS)
    text, messages = f"Three facts about {topic}:", [{"role": "user", "content": f"Tell me about {topic}."}]
    common = {"max_tokens": chance.randint(2, 12), "seed": chance.randrange(1000), "stream": chance.random() < 0.5}
    route = "generate_stream" if common["stream"] else "generate"
    weighted: list[tuple[int, str, dict[str, Any]]] = [
        (30, _CHAT, {"messages": messages}),
        (20, _TEXT, {"prompt": text, "temperature": 0, "stop": ["\n\n"]}),
        (10, _TEXT, {"prompt": [chance.randrange(10, 200) for _ in range(4)], "top_p": 0.9, "top_k": 40}),
        (10, f"/v2/models/{model}/{route}", {"text_input": text, "bad_words": ["the"]}),
        (8, _CHAT, {"messages": messages, "logprobs": True, "top_logprobs": 3, "presence_penalty": 1}),
        (5, _TEXT, {"prompt": [text, topic], "echo": True, "logprobs": 1, "max_tokens": 1}),
        (5, _CHAT, {"messages": messages, "n": 2}),
        (6, _CHAT, {"messages": messages, "response_format": {"type": "json_object"}}),
        (
            3,
            _CHAT,
            {"messages": [{"role": "user", "content": "Rate it."}], "tools": [_TOOL], "tool_choice": "required"},
        ),
        (3, _TEXT, {"prompt": text, "beam_width": 2}),
    ]
    [(_, path, options)] = chance.choices(weighted, [weight for weight, _, _ in weighted])
    return path, common | options


def mixed_calls(count: int, model: str, seed: int = 0) -> list[Call]:
    """A fifth are dropped midway, and a tenth are malformed."""
    chance, calls = random.Random(seed), []
    for index in range(count):
        path, body = _good_request(chance, model)
        if index % 10 == 0:
            calls.append(Call("malformed", *chance.choice(_MALFORMED)))
        elif index % 10 in (1, 2):
            waits_for_token = body["stream"] and "beam_width" not in body
            patience = None if waits_for_token else chance.uniform(0, 2)
            calls.append(Call("dropped", path, json.dumps(body | {"max_tokens": 60}).encode(), patience))
        else:
            calls.append(Call("whole", path, json.dumps(body).encode()))
    chance.shuffle(calls)
    return calls


def head_of(call: Call) -> bytes:
    line = f"{'POST' if call.body else 'GET'} {call.path} HTTP/1.1"
    return f"{line}\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(call.body)}\r\n\r\n".encode()


async def send(port: int, call: Call) -> tuple[int | None, bytes]:
    """The status, if one came before the call left, and all that was read. A hang raises TimeoutError."""
    reply = b""
    async with asyncio.timeout(HANG_SECONDS):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(head_of(call) + call.body)
            if call.kind != "dropped":
                reply = await reader.read()
            elif call.patience is None:
                while b"data: " not in reply and (piece := await reader.read(2**16)):
                    reply += piece
            else:
                with suppress(TimeoutError):
                    reply = await asyncio.wait_for(reader.read(), call.patience)
        finally:
            writer.close()
    return int(reply.split(maxsplit=2)[1]) if reply else None, reply


def fault_in(call: Call, status: int | None, reply: bytes) -> str | None:
    if call.kind == "malformed":
        return None if status in (400, 404, 413) and b'"error":' in reply else f"a malformed request got {status}"
    if call.kind == "dropped" and status is None:
        return None
    if status != 200 or b'{"error":' in reply:
        return f"a good request got {status}: {reply[-200:]!r}"
    is_cut = call.kind == "whole" and not reply.endswith((b"}", b"\r\n0\r\n\r\n"))
    return "an answer was cut short" if is_cut else None
