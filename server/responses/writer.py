"""An answer as a response's output items, and as the events that build them."""

import time
import uuid
from collections.abc import Iterable, Iterator
from itertools import count

from llama_wizard.generation import Chunk, Json, ToolCall, Usage
from llama_wizard.server.encoding import named_event
from llama_wizard.server.exchange import Writer
from llama_wizard.server.failures import ApiError
from llama_wizard.server.responses.body import ResponseBody
from llama_wizard.server.responses.tools import as_input

_REASONING, _TEXT = "reasoning_text", "output_text"


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _usage_json(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


class _TextItem:
    """A message or reasoning item that is still being written. `kind` is the type of its only part."""

    def __init__(self, kind: str, output_index: int) -> None:
        self.kind = kind
        self.text = ""
        self._id = _new_id("msg" if kind == _TEXT else "rs")
        self._index = {"output_index": output_index}
        self._place = {"item_id": self._id, **self._index, "content_index": 0}
        self._no_logprobs: Json = {"logprobs": []} if kind == _TEXT else {}

    def _part(self) -> Json:
        return {"type": self.kind, "text": self.text} | ({"annotations": []} if self.kind == _TEXT else {})

    def item(self, status: str) -> Json:
        shape: Json = {"type": "message", "role": "assistant"}
        if self.kind == _REASONING:
            shape = {"type": "reasoning", "summary": []}
        return {"id": self._id, **shape, "status": status, "content": [] if status == "in_progress" else [self._part()]}

    def start(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", **self._index, "item": self.item("in_progress")}
        yield {"type": "response.content_part.added", **self._place, "part": self._part()}

    def extend(self, text: str) -> Json:
        self.text += text
        return {"type": f"response.{self.kind}.delta", **self._place, "delta": text, **self._no_logprobs}

    def end(self, status: str) -> Iterator[Json]:
        yield {"type": f"response.{self.kind}.done", **self._place, "text": self.text, **self._no_logprobs}
        yield {"type": "response.content_part.done", **self._place, "part": self._part()}
        yield {"type": "response.output_item.done", **self._index, "item": self.item(status)}


class ResponseWriter(Writer):
    """Writes a response. An unstreamed one is built by the same steps, whose events are then dropped."""

    def __init__(self, model: str, body: ResponseBody) -> None:
        choice = body.tool_choice
        shown_choice = choice.model_dump(include={"type", "name"}) if choice.name else choice.mode
        self._envelope = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": body.parallel_tool_calls,
            "store": False,
            "tool_choice": shown_choice,
            "tools": [entry.model_dump(exclude_unset=True) for entry in body.tools if not entry.is_hosted],
            "usage": None,
        }
        self._offers = {offer.tool.name: offer for offer in body.offers}
        self._output: list[Json] = []
        self._open: _TextItem | None = None
        self._status = "in_progress"
        self._numbers = count()

    def _response(self) -> Json:
        return {**self._envelope, "status": self._status, "output": self._output}

    def _end_text(self, status: str = "completed") -> Iterator[Json]:
        if self._open:
            yield from self._open.end(status)
            self._output.append(self._open.item(status))
            self._open = None

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        if not self._open or self._open.kind != kind:
            yield from self._end_text()
            self._open = _TextItem(kind, len(self._output))
            yield from self._open.start()
        yield self._open.extend(text)

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._end_text()
        offer = self._offers.get(call.name)
        item: Json = {"call_id": call.id, "name": offer.entry.name if offer else call.name, "status": "completed"}
        if offer and offer.namespace:
            item["namespace"] = offer.namespace
        if offer and offer.entry.type == "custom":
            item |= {"type": "custom_tool_call", "id": _new_id("ctc"), "input": as_input(call.arguments)}
            field = "input"
        else:
            item |= {"type": "function_call", "id": _new_id("fc"), "arguments": call.arguments}
            field = "arguments"
        index = {"output_index": len(self._output)}
        place = {"item_id": item["id"], **index}
        yield {"type": "response.output_item.added", **index, "item": item | {field: "", "status": "in_progress"}}
        yield {"type": f"response.{item['type']}_{field}.delta", **place, "delta": item[field]}
        yield {"type": f"response.{item['type']}_{field}.done", **place, field: item[field]}
        yield {"type": "response.output_item.done", **index, "item": item}
        self._output.append(item)

    def _add(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.reasoning:
            yield from self._add_text(_REASONING, chunk.reasoning)
        if chunk.text:
            yield from self._add_text(_TEXT, chunk.text)
        for call in chunk.tool_calls:
            yield from self._add_call(call)
        if chunk.finish_reason == "length":
            self._status = "incomplete"
            self._envelope["incomplete_details"] = {"reason": "max_output_tokens"}
        elif chunk.finish_reason:
            self._status = "completed"
        if chunk.finish_reason:
            yield from self._end_text(self._status)

    def _send(self, events: Iterable[Json]) -> str:
        return "".join(named_event(event | {"sequence_number": next(self._numbers)}) for event in events)

    def _report(self, what: str) -> str:
        return self._send([{"type": f"response.{what}", "response": self._response()}])

    def whole(self, answers: list[Chunk], usage: Usage) -> Json:
        list(self._add(answers[0]))
        return self._response() | {"usage": _usage_json(usage)}

    def opening(self) -> str:
        return self._report("created") + self._report("in_progress")

    def heartbeat(self) -> str:
        return self._report("in_progress")  # Codex counts only events as signs of life, not comments

    def events(self, index: int, chunk: Chunk) -> str:
        return self._send(self._add(chunk))

    def closing(self, usage: Usage) -> str:
        self._envelope["usage"] = _usage_json(usage)
        return self._report(self._status)

    def failure(self, error: ApiError) -> str:
        self._status = "failed"
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        self._envelope["error"] = {"code": code, "message": error.message}
        return self._report("failed")
