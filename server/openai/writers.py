"""Chunks, written in the shapes of OpenAI's two completion routes."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence

from llama_wizard.generation import Chunk, Json, TokenScore, Usage
from llama_wizard.server.encoding import event
from llama_wizard.server.exchange import Writer
from llama_wizard.server.failures import ApiError, openai_error
from llama_wizard.server.openai.chat import ChatBody
from llama_wizard.server.openai.options import OpenAiBody

_DONE = "data: [DONE]\n\n"


def _usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _bytes(score: TokenScore) -> bytes:
    return score.raw or score.text.encode(errors="replace")


def _token(score: TokenScore) -> Json:
    return {"token": score.text, "logprob": score.logprob, "bytes": list(_bytes(score))}


def token_logprobs(scores: Sequence[TokenScore]) -> Iterator[Json]:
    """As a chat completion lists them."""
    shown = (score for score in scores if not score.hidden)
    return ({**_token(score), "top_logprobs": list(map(_token, score.alternatives))} for score in shown)


class _OpenAiWriter(Writer):
    def __init__(self, prefix: str, kind: str, model: str, body: OpenAiBody, with_logprobs: bool) -> None:
        self._envelope: Json = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._streams = body.stream
        self._with_logprobs = with_logprobs
        self._with_cumulative = with_logprobs or (body.beam_width or 1) > 1
        self._with_usage = body.stream_options.include_usage
        if self._with_usage:
            self._envelope["usage"] = None

    def _content(self, index: int, chunk: Chunk) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, scores: Sequence[TokenScore]) -> Json:
        raise NotImplementedError

    def _choice(self, index: int, chunk: Chunk) -> Json:
        logprobs = self._logprobs(index, chunk.scores) if self._with_logprobs else None
        choice = {
            "index": index,
            **self._content(index, chunk),
            "logprobs": logprobs,
            "finish_reason": chunk.finish_reason,
        }
        if self._with_cumulative and chunk.cumulative_logprob is not None:
            choice["cumulative_logprob"] = chunk.cumulative_logprob
        return choice

    def whole(self, answers: list[Chunk], usage: Usage) -> Json:
        choices = (self._choice(index, answer) for index, answer in enumerate(answers))
        return {**self._envelope, "choices": choices, "usage": _usage_json(usage)}

    def events(self, index: int, chunk: Chunk) -> str:
        return event({**self._envelope, "choices": [self._choice(index, chunk)]})

    def closing(self, usage: Usage) -> str:
        return (event(self.whole([], usage)) if self._with_usage else "") + _DONE

    def failure(self, error: ApiError) -> str:
        return event(openai_error(error)) + _DONE


class CompletionWriter(_OpenAiWriter):
    """Writes a text completion."""

    def __init__(self, model: str, body: OpenAiBody, with_logprobs: bool) -> None:
        super().__init__("cmpl", "text_completion", model, body, with_logprobs)
        self._offsets: Counter[int] = Counter()

    def _content(self, index: int, chunk: Chunk) -> Json:
        return {"text": chunk.text}

    def _logprobs(self, index: int, scores: Sequence[TokenScore]) -> Json:
        offsets = []
        for score in scores:
            offsets.append(self._offsets[index])
            if not score.hidden:  # a character counts with the token that holds its first byte
                self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in _bytes(score))
        return {
            "tokens": [score.text for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": (None if score.logprob is None else self._top(score) for score in scores),
            "text_offset": offsets,
        }

    @staticmethod
    def _top(score: TokenScore) -> Json:
        top: Json = {}
        for option in (*score.alternatives, score):  # two tokens can share a text: the likelier wins
            top.setdefault(option.text, option.logprob)
        return top


class ChatWriter(_OpenAiWriter):
    """Writes a chat completion."""

    def __init__(self, model: str, body: ChatBody, with_logprobs: bool) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__("chatcmpl", kind, model, body, with_logprobs)
        self._calls_sent: dict[int, int] = {}  # for each choice that has begun
        self._may_call = bool(body.tools)

    def _content(self, index: int, chunk: Chunk) -> Json:
        message: Json = {} if index in self._calls_sent else {"role": "assistant"}
        message["content"] = chunk.text
        if chunk.reasoning:  # clients are split between the two names
            message["reasoning_content"] = message["reasoning"] = chunk.reasoning
        sent = self._calls_sent.get(index, 0)
        self._calls_sent[index] = sent + len(chunk.tool_calls)
        # An answer that is only calls has null content, so its pieces must add up to null too.
        if sent or chunk.tool_calls or (self._may_call and not chunk.finish_reason):
            message["content"] = chunk.text or None
        if chunk.tool_calls:
            message["tool_calls"] = [
                ({"index": number} if self._streams else {})
                | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for number, call in enumerate(chunk.tool_calls, start=sent)
            ]
        return {"delta": message} if self._streams else {"message": {**message, "refusal": None}}

    def _logprobs(self, index: int, scores: Sequence[TokenScore]) -> Json:
        return {"content": token_logprobs(scores), "refusal": None}
