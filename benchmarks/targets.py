"""The project's speed targets, judged from a run. One whose samples are missing is left out."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.names import (
    AVX2,
    DRAFT,
    ENGINES,
    FP8,
    INT8,
    LLAMA_Q8,
    LOOKUP,
    MACHINE,
    OLLAMA,
    PLAIN,
    TRANSFORMERS,
)
from benchmarks.results import Results

PHASES = {"decode": "Decode, 1 stream", "batch": "Decode, 8 streams", "prefill": "Prefill, 256 tokens"}
_PEERS = (OLLAMA, LLAMA_Q8, TRANSFORMERS)


@dataclass(frozen=True)
class Verdict:
    measure: str
    against: str
    value: float
    goal: float
    at_most: bool = False
    style: str = "{:.2f}\N{MULTIPLICATION SIGN}"

    @property
    def met(self) -> bool:
        return self.value <= self.goal if self.at_most else self.value >= self.goal


def bandwidth_share(results: Results, engine: str) -> float | None:
    tokens_per_byte = results.ratio(("decode", engine), ("bandwidth", MACHINE))
    return None if tokens_per_byte is None else tokens_per_byte * results.weights_bytes[engine]


def _versus(
    results: Results,
    measure: str,
    metric: str,
    engine: str,
    rivals: tuple[str, ...],
    goal: float,
    at_most: bool = False,
) -> Iterator[Verdict]:
    """Against the rival that leaves us the lowest ratio."""
    ratios = [(results.ratio((metric, engine), (metric, rival)), rival) for rival in rivals]
    if known := [(ratio, rival) for ratio, rival in ratios if ratio is not None]:
        ratio, rival = min(known)
        against = "our plain rate" if rival == PLAIN else ENGINES[rival].label
        yield Verdict(measure, f"best peer: {against}" if len(known) > 1 else against, ratio, goal, at_most)


def judge(results: Results) -> Iterator[Verdict]:
    decode, batch, prefill = PHASES.values()
    yield from _versus(results, decode, "decode", FP8, _PEERS, 1.2)
    yield from _versus(results, decode, "decode", FP8, (TRANSFORMERS,), 4)
    if (share := bandwidth_share(results, FP8)) is not None:
        yield Verdict(decode, "the bandwidth limit", share, 0.85, style="{:.1%}")
    yield from _versus(results, batch, "batch", FP8, _PEERS, 3.5)
    yield from _versus(results, prefill, "prefill", FP8, (LLAMA_Q8,), 3)
    yield from _versus(results, prefill, "prefill", FP8, (TRANSFORMERS,), 1.2)
    yield from _versus(results, "Decode at 3,000 tokens", "long_decode", FP8, (LLAMA_Q8,), 1)
    yield from _versus(results, "Prefill, 3,000 tokens", "long_prefill", FP8, (LLAMA_Q8,), 1)
    yield from _versus(results, "Look-up, editing a text", "edit", LOOKUP, (PLAIN,), 2)
    yield from _versus(results, "Draft model, chat", "chat", DRAFT, (PLAIN,), 1.3)
    yield from _versus(results, "Look-up, chat", "chat", LOOKUP, (PLAIN,), 0.95)
    yield from _versus(results, "Look-up, 8 chats", "batch_chat", LOOKUP, (PLAIN,), 0.95)
    yield from _versus(results, "Start to first token", "start", FP8, (OLLAMA,), 1, at_most=True)
    yield from _versus(results, "Peak resident memory", "memory", FP8, (OLLAMA,), 1, at_most=True)
    if (kl := results.median("small_model_kl", INT8)) is not None:
        yield Verdict("int8: KL on SmolLM2-135M-Instruct", "float32", kl, 0.003, True, "{:.4f}")
    for metric, phase in PHASES.items():
        yield from _versus(results, f"int8: {phase}", metric, INT8, (OLLAMA, LLAMA_Q8), 1)
    for metric, phase in PHASES.items():
        yield from _versus(results, f"AVX2 forced: {phase}", metric, AVX2, _PEERS, 1)
