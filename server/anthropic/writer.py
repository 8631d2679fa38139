"""An answer as a message's content blocks, and as the events that build them."""

import uuid
from collections.abc import Iterator

from llama_wizard.generation import Chunk, Json, ToolCall, Usage
from llama_wizard.server.chats import arguments_of
from llama_wizard.server.encoding import encode, named_event
from llama_wizard.server.exchange import Writer
from llama_wizard.server.failures import ApiError, anthropic_error


def _text_block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _texts(chunk: Chunk) -> list[tuple[str, str]]:
    return [(kind, text) for kind, text in (("thinking", chunk.reasoning), ("text", chunk.text)) if text]


def _call_block(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_of(call)}


def _ending(chunk: Chunk) -> Json:
    reasons = {"length": "max_tokens", "tool_calls": "tool_use"}
    reason = reasons.get(chunk.finish_reason or "", "stop_sequence" if chunk.stop_string else "end_turn")
    return {"stop_reason": reason, "stop_sequence": chunk.stop_string if reason == "stop_sequence" else None}


def _usage_json(usage: Usage) -> Json:
    """Here, unlike in OpenAI's API, the input's count leaves out the tokens that were reused."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


class MessageWriter(Writer):
    """Writes a message."""

    def __init__(self, model: str) -> None:
        self._envelope = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._open: str | None = None  # the type of the block that is being streamed
        self._index = -1

    def whole(self, answers: list[Chunk], usage: Usage) -> Json:
        [answer] = answers
        content = [_text_block(*each) for each in _texts(answer)] + list(map(_call_block, answer.tool_calls))
        return {**self._envelope, "content": content, **_ending(answer), "usage": _usage_json(usage)}

    def opening(self) -> str:
        """The counts are not known yet. They follow in `message_delta`."""
        message = {**self._envelope, "content": [], **self._ending, "usage": _usage_json(Usage(0, 0))}
        return named_event({"type": "message_start", "message": message})

    def heartbeat(self) -> str:
        return named_event({"type": "ping"})

    def _stop_block(self) -> Iterator[Json]:
        if self._open:
            self._open = None
            yield {"type": "content_block_stop", "index": self._index}

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._stop_block()
        self._open = block["type"]
        self._index += 1
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _events(self, chunk: Chunk) -> Iterator[Json]:
        for kind, text in _texts(chunk):
            if kind != self._open:
                yield from self._start_block(_text_block(kind, ""))
            yield self._delta({"type": f"{kind}_delta", kind: text})
        for block in map(_call_block, chunk.tool_calls):
            yield from self._start_block(block | {"input": {}})
            yield self._delta({"type": "input_json_delta", "partial_json": encode(block["input"])})
        if chunk.finish_reason:
            self._ending = _ending(chunk)
            yield from self._stop_block()

    def events(self, index: int, chunk: Chunk) -> str:
        return "".join(map(named_event, self._events(chunk)))

    def closing(self, usage: Usage) -> str:
        last = {"type": "message_delta", "delta": self._ending, "usage": _usage_json(usage)}
        return named_event(last) + named_event({"type": "message_stop"})

    def failure(self, error: ApiError) -> str:
        return named_event(anthropic_error(error))
