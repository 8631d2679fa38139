"""An answer in the shapes of Ollama's chat and generate."""

import time
from datetime import UTC, datetime
from itertools import count

from llama_wizard.generation import Chunk, Json, Usage
from llama_wizard.server.chats import arguments_of
from llama_wizard.server.encoding import encode
from llama_wizard.server.exchange import Writer
from llama_wizard.server.failures import ApiError, plain_error
from llama_wizard.server.openai.writers import token_logprobs


def _line(payload: Json) -> str:
    return f"{encode(payload)}\n"


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by it


class OllamaWriter(Writer):
    """Writes one object, or a stream of them with one to a line."""

    stream_type = "application/x-ndjson"

    def __init__(self, model: str, is_chat: bool) -> None:
        self._model = model
        self._is_chat = is_chat
        self._started = time.perf_counter()
        self._call_numbers = count()
        self._reason = "stop"

    def _piece(self, chunk: Chunk) -> Json:
        piece: Json = {"model": self._model, "created_at": datetime.now(UTC).isoformat(), "done": False}
        if chunk.scores:
            piece["logprobs"] = token_logprobs(chunk.scores)
        if chunk.finish_reason == "length":
            self._reason = "length"
        thinking = {"thinking": chunk.reasoning} if chunk.reasoning else {}
        if not self._is_chat:
            return {**piece, "response": chunk.text, **thinking}
        message: Json = {"role": "assistant", "content": chunk.text, **thinking}
        for call in chunk.tool_calls:
            function = {"index": next(self._call_numbers), "name": call.name, "arguments": arguments_of(call)}
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        return {**piece, "message": message}

    def _totals(self, usage: Usage) -> Json:
        now = time.perf_counter()
        first_token_at = self.first_token_at or now
        return {
            "done": True,
            "done_reason": self._reason,
            "total_duration": _nanoseconds(now - self._started),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(first_token_at - self._started),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(now - first_token_at),
        }

    def loaded(self) -> Json:
        """The reply to a request with no prompt."""
        return self._piece(Chunk("")) | {"done": True, "done_reason": "load"}

    def whole(self, answers: list[Chunk], usage: Usage) -> Json:
        return self._piece(answers[0]) | self._totals(usage)

    def events(self, index: int, chunk: Chunk) -> str:
        piece = self._piece(chunk)
        return _line(piece) if chunk.text or chunk.reasoning or chunk.tool_calls or chunk.scores else ""

    def closing(self, usage: Usage) -> str:
        return _line(self.whole([Chunk("")], usage))

    def failure(self, error: ApiError) -> str:
        return _line(plain_error(error))
