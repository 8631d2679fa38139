"""The defaults that follow from a purpose on this machine, each with its reason."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from llama_wizard.providers.reference.planner.plan import Plan
from llama_wizard.wizard.setup.purposes import Purpose

Planning = Callable[..., Plan | None]  # plans the set-up with the changes that it is given as keywords

_ROOMY = 0.7  # of the free memory: what a longer context or a larger batch may bring the plan up to
TIGHT = 0.9  # beyond this, a smaller quantization or context is proposed
_SHORTEST_CONTEXT = 2048
_LARGEST_BATCH_ON_CPU, _LARGEST_BATCH_ON_GPU = 8, 32


@dataclass(frozen=True)
class Proposal:
    value: str
    reason: str


def holds(plan: Plan | None, share: float) -> bool:
    """An offloaded plan fills its card by design, so it is never taken to have room."""
    return plan is not None and plan.fullest.share <= share and not plan.offload


def _halvings(start: int, least: int) -> list[int]:
    return [start >> shift for shift in range(start.bit_length()) if shift == 0 or start >> shift >= least]


def _quantization(purpose: Purpose, plan: Planning, smallest: Plan) -> Proposal:
    if smallest.facts.inventory.scheme:
        return Proposal("auto", "the model is quantized already, and rounding it again would only lose accuracy")
    needs = {
        "max_seq_len": min(purpose.least_context, smallest.facts.spec.short_context),
        "max_batch_size": purpose.least_batch,
    }
    usual = plan(quantization=purpose.quantization, **needs)
    if usual and not usual.decision.scheme.is_quantized:
        return Proposal("none", "quantized weights need the C kernels, which `llama doctor` can explain")
    if usual and not holds(usual, TIGHT):
        return Proposal("int4", f"{purpose.quantization} would leave too little memory")
    return Proposal(purpose.quantization, purpose.why_quantization)


def _context(purpose: Purpose, plan: Planning, smallest: Plan) -> Proposal:
    longest = min(purpose.context, smallest.facts.spec.short_context)
    lengths = _halvings(longest, _SHORTEST_CONTEXT)

    def has_room(length: int) -> bool:
        planned = plan(max_seq_len=length)
        if length > purpose.least_context:
            return holds(planned, _ROOMY)
        return holds(planned, TIGHT) or bool(planned and planned.offload and planned.fullest.share <= 1)

    length = next(filter(has_room, lengths), lengths[-1])
    limit = (
        ""
        if length == purpose.context
        else "; the model takes no more"
        if length == longest
        else "; more would crowd the memory"
    )
    return Proposal(str(length), purpose.why_context + limit)


def _batch(purpose: Purpose, plan: Planning, smallest: Plan) -> Proposal:
    if purpose.least_batch == 1:
        return Proposal("auto", purpose.why_batch)

    def has_room(size: int) -> bool:
        return holds(plan(max_batch_size=size), _ROOMY if size > purpose.least_batch else TIGHT)

    sizes = _halvings(_LARGEST_BATCH_ON_GPU if smallest.gpu else _LARGEST_BATCH_ON_CPU, 2)
    if size := next(filter(has_room, sizes), None):
        return Proposal(str(size), purpose.why_batch)
    return Proposal("auto", "there is room for only one context, which four requests can share")


_RULES = {"quantization": _quantization, "max_seq_len": _context, "max_batch_size": _batch}
KEYS = tuple(_RULES)


def propose(purpose: Purpose, plan: Planning, open_keys: Collection[str]) -> dict[str, Proposal]:
    """For those of KEYS that are open, each on top of the ones before it. Nothing, if the model can't be planned."""
    assumed: dict[str, object] = {"max_batch_size": purpose.least_batch} if "max_batch_size" in open_keys else {}
    if not (smallest := plan(max_seq_len=2, max_batch_size=1)):
        return {}
    proposals = {}
    for key, rule in _RULES.items():
        if key in open_keys:
            proposals[key] = rule(purpose, lambda **changes: plan(**assumed | changes), smallest)
            assumed[key] = proposals[key].value
    return proposals
