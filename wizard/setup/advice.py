"""What the planner adds to the questions: suggestions that show their cost, limits, and the memory bar."""

import functools
from dataclasses import replace

from llama_wizard.distributions.build.prerequisites import unavailable_reason
from llama_wizard.distributions.config import ENVIRONMENT_TYPES, Distribution
from llama_wizard.errors import UserError
from llama_wizard.model_names import is_local
from llama_wizard.providers.coercion import coerce
from llama_wizard.providers.engines import engine_here, replicas_of
from llama_wizard.providers.local_model import LocalModelConfig
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.machine import this_machine
from llama_wizard.providers.reference.planner.plan import Plan, Planner
from llama_wizard.providers.registry import PROVIDERS
from llama_wizard.units import format_bytes, format_parameters, format_speed
from llama_wizard.wizard import completion
from llama_wizard.wizard.prompting.options import Option
from llama_wizard.wizard.setup import shelf

_QUANTIZATIONS = {
    "fp8": "near the original",
    "int8": "nearer still, and a little larger",
    "int4": "clearly less exact; smallest",
    "none": "exact, as the model is stored",
    "fp8_block": "as fp8, with a scale a block",
    "fp8_tensor": "as fp8, with one scale a matrix",
    "fp8_e5m2": "less exact than fp8, and no smaller",
    "auto": "fp8, unless already quantized",
    "bf16": "16-bit",
    "fp16": "16-bit",
    "fp32": "for checking; slow",
}


def _model_option(offer: shelf.Offer, recommended: str) -> Option:
    plan, entry = offer.plan, offer.entry
    marks = {
        "fits" if plan.fits else "too big": True,
        "on disk": offer.is_on_disk,
        "gated": entry and entry.gated and not offer.is_on_disk,
        "base model": entry and not entry.chat,
        "recommended": offer.model == recommended,
    }
    costs = [f"{format_bytes(plan.download_bytes)} download"] if plan.download_bytes else []
    costs.append(f"{format_bytes(plan.needs[0].total_bytes)} memory")
    costs += [f"about {format_speed(speed)}"] if plan.fits and (speed := plan.tokens_per_second) else []
    costs += [f"for {entry.good_for}"] if entry and entry.good_for else []
    note = f"{format_parameters(offer.parameters):>4}  {', '.join(mark for mark, holds in marks.items() if holds)}"
    return Option(offer.model, note, label=entry.name if entry else "", detail=", ".join(costs))


def _provider_option(name: str) -> Option:
    try:
        return Option(name, PROVIDERS[name].summary)
    except UserError as error:
        return Option(name, unavailable=error.problem)


class Advisor:
    """Plans for the wizard. It reads the machine once, so that the figures of one set-up agree with each other."""

    def __init__(self) -> None:
        self.machine = this_machine()
        self._here, self._built = Planner(self.machine), Planner(replace(self.machine, torch_platform=None))

    @functools.cached_property
    def _offers(self) -> list[shelf.Offer]:
        return shelf.offers(self._here)

    @functools.cached_property
    def recommended(self) -> str:
        return shelf.recommended(self._offers)

    def planner(self, distribution: Distribution) -> Planner:
        planner = self._here if distribution.environment.type == "current" else self._built
        return planner.counting(replicas_of(distribution.provider))

    def forget(self) -> None:
        """Drops what is known of models, as after a login that gives access to one."""
        self._here.forget()
        self._built.forget()

    def plan(self, distribution: Distribution, **changes: object) -> Plan | None:
        """None if it runs elsewhere, or can't be planned yet. The questions and the start explain any fault."""
        if not (config := engine_here(distribution.provider)):
            return None
        try:
            return self.planner(distribution).plan(coerce(ReferenceConfig, config.model_dump() | changes))
        except UserError:
            return None

    def options(self, key: str, distribution: Distribution) -> list[Option]:
        config = distribution.provider
        if key == "environment":
            return [Option(kind, unavailable=unavailable_reason(kind)) for kind in ENVIRONMENT_TYPES]
        if key == "provider":
            return list(map(_provider_option, PROVIDERS))
        if key == "model" and isinstance(config, LocalModelConfig):
            offers = shelf.offers(self._here, (config.model,)) if is_local(config.model) else self._offers
            return [_model_option(offer, self.recommended) for offer in offers]
        if key == "quantization" and isinstance(config, LocalModelConfig):
            return [self._quantization_option(name, distribution) for name in _QUANTIZATIONS]
        return list(map(Option, completion.WORDS.get(key, ())))

    def _quantization_option(self, name: str, distribution: Distribution) -> Option:
        try:
            coerce(type(distribution.provider), distribution.provider.model_dump() | {"quantization": name})
        except UserError:
            return Option(name, unavailable=f"not with {distribution.provider.type}")
        # Whether it can fit at all, since the length and the batch are still to come.
        plan = self.plan(distribution, quantization=name, max_seq_len=2, max_batch_size=1)
        if plan is None:
            return Option(name, _QUANTIZATIONS[name])
        wanted, stored, need = plan.config.quantization.scheme(), plan.facts.inventory.scheme, plan.needs[0]
        size, reason = f"{format_bytes(need.weights_bytes):>9}", None
        if wanted and wanted.is_quantized and not plan.decision.scheme.is_quantized:
            reason = "needs the C kernels: see `llama doctor`"
        elif wanted and wanted.format == "bf16" != plan.decision.scheme.format:
            reason = "this GPU has no bf16"
        elif plan.fullest.share > 1:
            reason = f"{size}  too big for {format_bytes(plan.fullest.free_bytes or 0)} free"
        note = _QUANTIZATIONS[name]
        if stored:
            note = "as the model is stored" if plan.decision.scheme == stored else "converted, and no more exact"
        if plan.facts.stored_as.is_mostly_experts and plan.decision.scheme.is_quantized:
            note = f"its experts stay in {plan.decision.cache}"
        return Option(name, f"{size}  {note}", reason)

    def limit(self, key: str, distribution: Distribution) -> str | None:
        if key not in ("max_seq_len", "max_batch_size") or (plan := self.plan(distribution)) is None:
            return None
        largest = self.planner(distribution).largest(plan.config, key)
        if key == "max_batch_size":
            pool = plan.limits.kv_cache_tokens
            at = f"sharing {pool} tokens" if pool else f"at {plan.limits.max_seq_len} tokens each"
            return f"Up to {largest} will fit, {at}." if largest else f"Not even one will fit, {at}."
        if largest == plan.facts.spec.context:
            return f"Up to {largest} will fit, which is the model's whole context."
        return f"Up to {largest} will fit, of the model's {plan.facts.spec.context}." if largest else "None will fit."
