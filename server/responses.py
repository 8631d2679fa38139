"""Chunks, written in the shapes of OpenAI's two completion routes."""

import time
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from llama_wizard.generation import Chunk, TokenScore, Usage

Json = dict[str, Any]


def join_chunks(chunks: Sequence[Chunk]) -> Chunk:
    scores = tuple(score for chunk in chunks for score in chunk.scores)
    return Chunk("".join(chunk.text for chunk in chunks), scores, chunks[-1].finish_reason, chunks[-1].usage)


def usage_json(usages: Iterable[Usage | None]) -> Json:
    known = [usage for usage in usages if usage]
    prompt = sum(usage.prompt_tokens for usage in known)
    completion = sum(usage.completion_tokens for usage in known)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in known)},
    }


def _envelope(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


class CompletionWriter:
    def __init__(self, model: str, with_logprobs: bool) -> None:
        self.envelope = _envelope("cmpl", "text_completion", model)
        self._with_logprobs = with_logprobs
        self._offsets: Counter[int] = Counter()

    def choice(self, index: int, chunk: Chunk) -> Json:
        logprobs = self._logprobs(index, chunk.scores) if self._with_logprobs else None
        return {
            "index": index,
            "text": chunk.text,
            "logprobs": logprobs,
            "finish_reason": chunk.finish_reason,
        }

    def _logprobs(self, index: int, scores: Sequence[TokenScore]) -> Json:
        offsets = []
        for score in scores:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(score.text)
        return {
            "tokens": [score.text for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [None if score.logprob is None else self._top(score) for score in scores],
            "text_offset": offsets,
        }

    @staticmethod
    def _top(score: TokenScore) -> Json:
        top: Json = {}
        for option in (*score.alternatives, score):  # two tokens can share a text: the likelier wins
            top.setdefault(option.text, option.logprob)
        return top


class ChatWriter:
    def __init__(self, model: str, with_logprobs: bool, streamed: bool) -> None:
        self.envelope = _envelope("chatcmpl", "chat.completion.chunk" if streamed else "chat.completion", model)
        self._with_logprobs = with_logprobs
        self._key = "delta" if streamed else "message"
        self._opening: Json = {"role": "assistant"}

    def choice(self, index: int, chunk: Chunk) -> Json:
        message, self._opening = {**self._opening, "content": chunk.text}, {}
        content = [
            {**self._token(score), "top_logprobs": [self._token(other) for other in score.alternatives]}
            for score in chunk.scores
        ]
        logprobs = {"content": content, "refusal": None} if self._with_logprobs else None
        return {
            "index": index,
            self._key: message,
            "logprobs": logprobs,
            "finish_reason": chunk.finish_reason,
        }

    @staticmethod
    def _token(score: TokenScore) -> Json:
        whole_characters = "\ufffd" not in score.text
        return {
            "token": score.text,
            "logprob": score.logprob,
            "bytes": list(score.text.encode()) if whole_characters else None,
        }
