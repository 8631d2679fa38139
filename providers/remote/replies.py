"""A stream of OpenAI's events, read back into chunks."""

import uuid
from collections.abc import Iterable, Iterator

from llama_wizard.errors import UserError
from llama_wizard.generation import Chunk, FinishReason, Json, TokenScore, ToolCall, Usage

UNKNOWN_TOKEN = -1  # the API names a token by its text alone

_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos_token", "stop_sequence", "eos"), "stop"),
    "length": "length",
    "tool_calls": "tool_calls",
}


def _chat_score(entry: Json) -> TokenScore:
    raw = bytes(entry.get("bytes") or ())
    alternatives = tuple(map(_chat_score, entry.get("top_logprobs") or ()))
    is_partial = raw and raw != entry["token"].encode(errors="replace")
    return TokenScore(UNKNOWN_TOKEN, entry["token"], entry["logprob"], alternatives, raw if is_partial else None)


def _scores(logprobs: Json) -> tuple[TokenScore, ...]:
    if "tokens" not in logprobs:
        return tuple(map(_chat_score, logprobs.get("content") or ()))
    tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
    return tuple(
        TokenScore(
            UNKNOWN_TOKEN, text, logprob, tuple(TokenScore(UNKNOWN_TOKEN, *pair) for pair in (top or {}).items())
        )
        for text, logprob, top in zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True)
    )


def _usage(counts: Json) -> Usage:
    return Usage(
        counts["prompt_tokens"],
        counts["completion_tokens"],
        (counts.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        (counts.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
    )


def read_chunks(events: Iterable[Json]) -> Iterator[Chunk]:
    """The last chunk waits for the stream's end, since usage comes after the finish reason."""
    calls: list[dict[str, str]] = []
    latest: dict[object, dict[str, str]] = {}  # by index
    reason, usage, cumulative = None, None, None
    for event in events:
        usage = _usage(event["usage"]) if event.get("usage") else usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            reason = choice.get("finish_reason") or reason
            cumulative = choice.get("cumulative_logprob", cumulative)
            for piece in delta.get("tool_calls") or ():
                index, function = piece.get("index", piece.get("id")), piece.get("function") or {}
                call = latest.get(index)
                # Some servers give every call the index 0.
                if not call or (
                    call["name"] and function.get("name") and piece.get("id") not in (None, "", call["id"])
                ):
                    call = latest[index] = {"id": f"call_{uuid.uuid4().hex[:24]}", "name": "", "arguments": ""}
                    calls.append(call)
                call["id"] = piece.get("id") or call["id"]
                call["name"] = function.get("name") or call["name"]
                call["arguments"] += function.get("arguments") or ""
            chunk = Chunk(
                choice.get("text") or delta.get("content") or delta.get("refusal") or "",
                _scores(choice.get("logprobs") or {}),
                reasoning=delta.get("reasoning_content") or delta.get("reasoning") or "",
            )
            if chunk.text or chunk.scores or chunk.reasoning:
                yield chunk
    if reason is None:
        raise UserError("The server's answer broke off.", "See that server's log.")
    if reason not in _FINISH_REASONS:
        raise UserError(f"The server ended its answer early: {reason}.")
    tool_calls = tuple(ToolCall(**call) for call in calls)
    yield Chunk("", (), _FINISH_REASONS[reason], usage, tool_calls=tool_calls, cumulative_logprob=cumulative)
