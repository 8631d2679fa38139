"""The panel that follows the answers: memory by part, any split between card and CPU, download and speed."""

from rich.text import Text

from llama_wizard.providers.reference.planner.needs import Need
from llama_wizard.providers.reference.planner.plan import Plan
from llama_wizard.units import format_bytes, format_speed
from llama_wizard.wizard import output
from llama_wizard.wizard.plan.encoders import EncoderPlan
from llama_wizard.wizard.setup.view import Facts

_BAR_WIDTH = 16
_COLOURS = ("cyan", "magenta", "blue")
_NEARLY_FULL = 0.9


def _glyphs() -> list[str]:
    """For weights, cache, the rest and what is free. They differ without colour too."""
    return list("█▓▒░" if output.meter(1, 1) == "█" else "#=-.")


def _memory(heading: str, need: Need) -> Facts:
    weights = need.weights_bytes + need.embedding_bytes
    cache = need.kv_cache_bytes + need.recurrent_state_bytes
    parts = {"weights": weights, "cache": cache, "other": need.total_bytes - weights - cache}
    *glyphs, free = _glyphs()
    bar, legend, so_far = Text(), [], 0
    for (name, size), glyph, colour in zip(parts.items(), glyphs, _COLOURS, strict=True):
        if size > 0:
            so_far += size
            end = max(round(_BAR_WIDTH * so_far / max(need.free_bytes or 0, need.total_bytes)), 1)
            bar.append(glyph * (end - len(bar)), colour)
            # No-break spaces keep each part on one line.
            legend.append(Text(f"{name} {format_bytes(size)}".replace(" ", "\N{NO-BREAK SPACE}"), colour))
    bar.append(free * (_BAR_WIDTH - len(bar)), "dim")
    amounts = f" {format_bytes(need.total_bytes)} of {format_bytes(need.free_bytes or 0)} free"
    if need.share > 1:
        bar.append(f"{amounts}, too much", "bold red")
    else:
        bar.append(amounts, "yellow" if need.share > _NEARLY_FULL else "")
    return [(heading, bar), ("", Text(", ").join(legend))]


def _speed(plan: Plan) -> str:
    if plan.facts.spec.fallback:
        return "slow path, through transformers"
    return f"about {format_speed(speed)}" if (speed := plan.tokens_per_second) else "not known"


def facts_of(plan: Plan, embedder: EncoderPlan | None = None) -> Facts:
    """Of several cards it shows the fullest, and the host only if that holds weights or lacks room."""
    host = next(need for need in plan.needs if need.device == "cpu")
    cards = [need for need in plan.needs if need is not host]
    facts = list(_memory("GPU", max(cards, key=lambda need: need.share))) if cards else []
    offload = plan.offload
    if not cards or offload or host.share > 1:
        facts += _memory("Memory", host)
    if offload:
        facts.append(("Split", Text(f"{offload} on the CPU", "yellow")))
    download = plan.download_bytes
    if embedder:
        download += embedder.need.download_bytes
        style = "bold red" if embedder.shortfall else ""
        facts.append(("Search", Text(f"{format_bytes(embedder.need.total_bytes)} more for embeddings", style)))
    size = Text(format_bytes(download) if download else "none, it is on disk")
    if not plan.fits_on_disk:
        size.append(f", but the disk has {format_bytes(plan.free_disk or 0)} free", "bold red")
    return [*facts, ("Download", size), ("Speed", Text(_speed(plan)))]
