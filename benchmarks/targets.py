"""The project's speed targets, judged from a run. One whose samples are missing is left out."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.names import (
    DRAFT,
    EIGHT_BIT_PEERS,
    FOUR_BIT_PEERS,
    FP8,
    GGUF,
    INT4,
    INT8,
    LLAMA_Q4,
    LOOKUP,
    MACHINE,
    OLLAMA,
    PLAIN,
)
from benchmarks.results import Results

PHASES = {"decode": "Decode, 1 stream", "batch": "Decode, 8 streams", "prefill": "Prefill, 256 tokens"}
_SPEEDS = {**PHASES, "long_decode": "Decode at 3,000 tokens", "long_prefill": "Prefill, 3,000 tokens"}
_EIGHT_BIT_GOALS = {"decode": 1.3, "batch": 1.5, "prefill": 1.15, "long_decode": 1, "long_prefill": 1}
_FOUR_BIT_GOALS = {"decode": 1.4, "batch": 1.5, "prefill": 1.3, "long_decode": 1, "long_prefill": 1}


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
    """How much of the machine's read limit decoding one stream uses."""
    tokens_per_byte = results.ratio(("decode", engine), ("bandwidth", MACHINE))
    if tokens_per_byte is None or not results.reads_all_weights:
        return None
    return tokens_per_byte * results.weights_bytes[engine]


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
        against = "our plain rate" if rival == PLAIN else results.label(rival)
        yield Verdict(measure, f"best peer: {against}" if len(known) > 1 else against, ratio, goal, at_most)


def judge(results: Results) -> Iterator[Verdict]:
    for name, engine, peers, goals in (
        ("FP8", FP8, EIGHT_BIT_PEERS, _EIGHT_BIT_GOALS),
        ("int8", INT8, EIGHT_BIT_PEERS, _EIGHT_BIT_GOALS),
        ("int4", INT4, FOUR_BIT_PEERS, _FOUR_BIT_GOALS),
        ("Q4_K_M", GGUF, FOUR_BIT_PEERS, dict.fromkeys(PHASES, 1.0)),
    ):
        for metric, goal in goals.items():
            yield from _versus(results, f"{name}: {_SPEEDS[metric]}", metric, engine, peers, goal)
        if engine in (FP8, INT8) and (share := bandwidth_share(results, engine)) is not None:
            yield Verdict(f"{name}: {PHASES['decode']}", "the read limit", share, 0.9, style="{:.1%}")
    yield from _versus(results, "int4: KL", "kl", INT4, (LLAMA_Q4,), 1, at_most=True)
    yield from _versus(results, "int4: bytes of weights", "weights", INT4, (LLAMA_Q4,), 1, at_most=True)
    yield from _versus(results, "Q4_K_M: bytes of weights", "weights", GGUF, (LLAMA_Q4,), 1.05, at_most=True)
    yield from _versus(results, "Look-up, editing a text", "edit", LOOKUP, (PLAIN,), 2)
    yield from _versus(results, "Draft model, chat", "chat", DRAFT, (PLAIN,), 1.3)
    yield from _versus(results, "Look-up, chat", "chat", LOOKUP, (PLAIN,), 0.95)
    yield from _versus(results, "Look-up, 8 chats", "batch_chat", LOOKUP, (PLAIN,), 0.95)
    yield from _versus(results, "Start to first token", "start", FP8, (OLLAMA,), 0.5, at_most=True)
    yield from _versus(results, "Peak resident memory", "memory", FP8, (OLLAMA,), 1, at_most=True)
    if (kl := results.median("small_model_kl", INT8)) is not None:
        yield Verdict("int8: KL on SmolLM2-135M-Instruct", "float32", kl, 0.003, True, "{:.4f}")
