"""The planner as the wizard uses it: the models on offer, a plan for any answers, and their limits."""

import functools
from dataclasses import replace

from llama_wizard.distributions.config import Distribution
from llama_wizard.errors import UserError
from llama_wizard.providers.coercion import coerce
from llama_wizard.providers.engines import engine_here, replicas_of
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.machine import this_machine
from llama_wizard.providers.reference.planner.plan import Plan, Planner
from llama_wizard.wizard.setup import shelf
from llama_wizard.wizard.setup.purposes import CHAT, Purpose


class Advisor:
    """Plans for the wizard. It reads the machine once, so that the figures of one set-up agree with each other."""

    def __init__(self) -> None:
        self.machine = this_machine()
        self.here, self._built = Planner(self.machine), Planner(replace(self.machine, torch_platform=None))

    @functools.cached_property
    def offers(self) -> list[shelf.Offer]:
        return shelf.offers(self.here)

    def recommended(self, purpose: Purpose | None = None) -> str:
        return shelf.recommended(self.here, self.offers, purpose or CHAT)

    def planner(self, distribution: Distribution) -> Planner:
        planner = self.here if distribution.environment.type == "current" else self._built
        return planner.counting(replicas_of(distribution.provider))

    def forget(self) -> None:
        """Drops what is known of models, as after a login that gives access to one."""
        self.here.forget()
        self._built.forget()

    def plan(self, distribution: Distribution, **changes: object) -> Plan | None:
        """None if it runs elsewhere, or can't be planned yet. The questions and the start explain any fault."""
        if not (config := engine_here(distribution.provider)):
            return None
        try:
            return self.planner(distribution).plan(coerce(ReferenceConfig, config.model_dump() | changes))
        except UserError:
            return None

    def limit(self, key: str, distribution: Distribution) -> str:
        if key not in ("max_seq_len", "max_batch_size") or (plan := self.plan(distribution)) is None:
            return ""
        largest = self.planner(distribution).largest(plan.config, key)
        if key == "max_batch_size":
            pool = plan.limits.kv_cache_tokens
            at = f"sharing {pool} tokens" if pool else f"at {plan.limits.max_seq_len} tokens each"
            return f"Up to {largest} will fit, {at}." if largest else f"Not even one will fit, {at}."
        if largest == plan.facts.spec.context:
            return f"Up to {largest} will fit, which is the model's whole context."
        return f"Up to {largest} will fit, of the model's {plan.facts.spec.context}." if largest else "None will fit."
