"""A run, as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks.names import DRAFT, LOOKUP, MACHINE, PLAIN, REPORT_ORDER
from benchmarks.results import Results
from benchmarks.targets import PHASES, bandwidth_share, judge

# metric: heading, format, divisor
_COLUMNS = {
    **{metric: (phase, "{:.1f}", 1) for metric, phase in PHASES.items()},
    "long_decode": ("Decode at 3,000", "{:.1f}", 1),
    "long_prefill": ("Prefill, 3,000", "{:.1f}", 1),
    "start": ("First token", "{:.2f} s", 1),
    "memory": ("Peak memory", "{:.2f} GB", 10**9),
    "weights": ("Weights", "{:,.0f} MiB", 2**20),
    "kl": ("KL", "{:.4f}", 1),
    "perplexity_change": ("Perplexity", "{:+.1%}", 1),
}
_SPECULATION = {"edit": "Editing a text", "chat": "Chat", "batch_chat": "8 chats"}


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---" if at < text_columns else "---:" for at in range(len(headings))]
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, rule, *rows)]
    return "\n".join(lines) if len(lines) > 2 else ""


def _cell(value: float | None, style: str = "{:.1f}", divisor: int = 1) -> str:
    return "" if value is None else style.format(value / divisor)


def _engines(results: Results) -> str:
    columns = {metric: column for metric, column in _COLUMNS.items() if metric in results.samples}
    rows = []
    for engine in REPORT_ORDER:
        cells = [_cell(results.median(metric, engine), *column[1:]) for metric, column in columns.items()]
        if any(cells):
            rows.append([results.label(engine), *cells])
    return _table(["Engine", *(column[0] for column in columns.values())], rows)


def _speculation(results: Results) -> str:
    rows = [
        [label, *(_cell(results.median(metric, way)) for way in (PLAIN, LOOKUP, DRAFT))]
        for metric, label in _SPECULATION.items()
        if metric in results.samples
    ]
    return _table(["Speculation, FP8", "Plain", "Look-up", "Draft model"], rows)


def _limits(results: Results) -> str:
    bandwidth, rate = results.median("bandwidth", MACHINE), results.median("matrix_rate", MACHINE)
    if bandwidth is None or rate is None:
        return ""
    text = f"Limits: {bandwidth / 1e9:.1f} GB/s read, and {rate / 1e9:.0f} GFLOP/s in torch's bf16 product."
    shares = [
        f"{share:.0%} ({results.label(engine)})"
        for engine in REPORT_ORDER
        if engine in results.weights_bytes and (share := bandwidth_share(results, engine)) is not None
    ]
    return f"{text} Decoding one stream uses this much of the bandwidth: {', '.join(shares)}." if shares else text


def _targets(results: Results) -> str:
    rows = [
        [
            verdict.measure,
            verdict.against,
            f"{'≤' if verdict.at_most else '≥'} {verdict.style.format(verdict.goal)}",
            verdict.style.format(verdict.value),
            "met" if verdict.met else "**missed**",
        ]
        for verdict in judge(results)
    ]
    return _table(["Measure", "Against", "Target", "Measured", "Result"], rows, 2)


def markdown(results: Results) -> str:
    opening = (
        f"{results.model} on {results.processor}, {results.threads} threads. "
        "Speeds are medians in tokens a second, and ratios are medians of same-round ratios."
    )
    notes = "\n".join(f"- {note}" for note in results.notes)
    parts = (opening, _engines(results), _speculation(results), _limits(results), _targets(results), notes)
    return "\n\n".join(filter(None, parts))
