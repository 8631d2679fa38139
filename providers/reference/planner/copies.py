"""Offers the catalogue's quantized copy of a model whose download would mostly be thrown away."""

from llama_wizard.model_names import catalogue_entry
from llama_wizard.providers.reference.planner.plan import Plan
from llama_wizard.schemes import BITS
from llama_wizard.units import format_bytes

_FAR_LARGER = 1.5  # times what is kept
_COPY_BITS = 4.9  # for each parameter in Q4_K_M: llama.cpp lists 4.58 GiB for Llama 3 8B


def smaller_download(plan: Plan) -> str | None:
    """The offer in words, if there is one to make."""
    entry, facts = catalogue_entry(plan.config.model), plan.facts
    if not (entry and entry.gguf and plan.download_bytes) or facts.is_on_disk or plan.config.adapter:
        return None
    kept = facts.weights(plan.decision).total + facts.table_bytes
    if facts.download_bytes < _FAR_LARGER * kept:
        return None
    cost = ", but is less exact" if BITS[plan.decision.scheme.format] >= 8 else ""
    return (
        f"It downloads {format_bytes(facts.download_bytes)} to keep {format_bytes(kept)}. "
        f"`--model {entry.gguf}` downloads about {format_bytes(int(facts.parameters * _COPY_BITS / 8))}{cost}."
    )
