"""Changes that make a plan fit, those that give up least first. Each is planned before it is offered."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from llama_wizard.errors import UserError
from llama_wizard.model_names import CatalogueEntry, catalogue
from llama_wizard.providers.coercion import coerce
from llama_wizard.providers.reference.config import DEFAULT_CONTEXT, ReferenceConfig
from llama_wizard.providers.reference.model.shares import possible_sizes
from llama_wizard.providers.reference.planner.facts import from_catalogue
from llama_wizard.providers.reference.planner.plan import Plan, Planner
from llama_wizard.schemes import BITS

Changes = dict[str, object]

_SHARE = 0.99  # free memory moves a little between one command and the next
_SHORTEST_USEFUL = 512
_MOST_OFFERED = 8
_BELONGS_TO_THE_MODEL = ("revision", "draft_model", "adapter")


@dataclass(frozen=True)
class Alternative:
    """Changes to a config, and the plan that they give."""

    changes: Changes  # as answers, so each is also a flag
    plan: Plan


class _Search:
    """Tries changes to a plan that does not fit, or that fits only by offloading."""

    def __init__(self, planner: Planner, plan: Plan) -> None:
        self._planner, self._plan = planner, plan
        # An alternative offloads unasked only if the plan did, and failed for want of system memory.
        self._stays_whole = plan.config.offload == "auto" and (plan.fits or not plan.offload)
        decision, spec, is_apple = plan.decision, plan.facts.spec, plan.gpu and plan.gpu.platform == "mps"
        can_quantize = not plan.facts.inventory.scheme
        self._fp8: Changes = {"quantization": "fp8"} if can_quantize and BITS[decision.scheme.format] > 8 else {}
        self._int4: Changes = {"quantization": "int4"} if can_quantize and decision.scheme.format != "int4" else {}
        suits_fp8_cache = decision.cache != "e4m3" and not (spec.needs_fp16_keys or spec.fallback or is_apple)
        self._fp8_cache: Changes = {"kv_cache_dtype": "fp8"} if suits_fp8_cache else {}

    def _config(self, changes: Changes) -> ReferenceConfig:
        return coerce(ReferenceConfig, {**self._plan.config.model_dump(), **changes})

    def _unless_offloaded(self, changes: Changes) -> ReferenceConfig:
        """For finding sizes: the planner would otherwise make room for any size by offloading more."""
        config = self._config(changes)
        return config.model_copy(update={"offload": "none"}) if self._stays_whole else config

    def fitting(self, changes: Changes | None) -> Alternative | None:
        if not changes:
            return None
        try:
            plan = self._planner.plan(self._config(changes))
        except UserError:  # a combination that the engine refuses is no alternative
            return None
        if plan.offload and ("model" in changes or (self._stays_whole and "offload" not in changes)):
            return None
        return Alternative(changes, plan) if plan.fits_within(_SHARE) else None

    def _shorter(self, changes: Changes) -> Changes | None:
        length = self._planner.largest(self._unless_offloaded(changes), "max_seq_len", _SHARE)
        length -= length % (1024 if length > 1024 else _SHORTEST_USEFUL)
        return {**changes, "max_seq_len": length} if 0 < length < self._plan.limits.max_seq_len else None

    def _fewer(self, changes: Changes) -> Changes | None:
        size = self._planner.largest(self._unless_offloaded(changes), "max_batch_size", _SHARE)
        return {**changes, "max_batch_size": size} if 0 < size < self._plan.limits.max_batch_size else None

    def _pooled(self, changes: Changes) -> Changes | None:
        """The largest shared KV cache that fits. Requests then wait for room, but no answer changes."""
        limits = self._plan.limits
        tokens = self._planner.largest(self._unless_offloaded(changes), "kv_cache_tokens", _SHARE)
        if not 0 < tokens < (limits.kv_cache_tokens or limits.max_seq_len * limits.max_batch_size):
            return None
        return {**changes, "kv_cache_tokens": max(tokens - tokens % 1024, limits.max_seq_len)}

    def fewer_replicas(self) -> Alternative | None:
        if not (replicas := self._plan.replicas):
            return None
        for count in range(replicas.count - 1, 0, -1):
            plan = self._planner.counting(replace(replicas, count=count)).plan(self._plan.config)
            if plan.fits_within(_SHARE):
                return Alternative({"replicas": count, "max_replicas": "none"}, plan)
        return None

    def _single(self) -> Changes:
        return {"max_batch_size": 1} if self._plan.limits.max_batch_size > 1 else {}

    def _squeezed(self, changes: Changes) -> Changes | None:
        """These changes, with as little else as it takes to fit."""
        if self.fitting(changes):
            return changes
        return self._pooled(changes) or self._fewer(changes) or self._shorter(changes | self._single())

    def _swap_for(self, entry: CatalogueEntry) -> Changes:
        config = self._plan.config
        changes: Changes = {"model": entry.id}
        changes |= {key: "none" for key in _BELONGS_TO_THE_MODEL if getattr(config, key, None)}
        changes |= {"offload": "auto"} if config.asks_for_offload else {}
        return changes | ({"max_seq_len": entry.context} if (config.max_seq_len or 0) > entry.context else {})

    def _smaller_model(self) -> Changes | None:
        """The largest that fits, of the same maker if one of theirs does."""
        maker, size = self._plan.config.model.partition("/")[0], self._plan.facts.parameters
        smaller = [e for e in reversed(catalogue()) if e.chat and from_catalogue(e.id).parameters < size]
        smaller.sort(key=lambda entry: (not entry.id.startswith(f"{maker}/"), entry.gated))
        modest = self._single()
        if self._plan.limits.max_seq_len > DEFAULT_CONTEXT:
            modest["max_seq_len"] = DEFAULT_CONTEXT
        if self._plan.limits.kv_cache_tokens:
            modest["kv_cache_tokens"] = "none"
        swaps = (self._swap_for(entry) | more for more in ({}, self._fp8 | modest) for entry in smaller)
        return next((swap for swap in swaps if self.fitting(swap)), None)

    def _splits(self) -> list[Changes]:
        """Over more of the machine's cards, the fewest first."""
        plan, splits = self._plan, list[Changes]()
        for size in possible_sizes(plan.facts.spec):
            with suppress(UserError):
                last = plan.machine.rank_devices(plan.config.device, size)[-1]
                if size > plan.config.tensor_parallel_size and last.name.startswith("cuda"):
                    splits.append({"tensor_parallel_size": size})
        return splits

    def _split(self) -> Iterator[Changes | None]:
        """If no split is enough by itself, the widest with as little else as it takes."""
        splits = self._splits()
        if enough := next(filter(self.fitting, splits), None):
            yield enough
        elif splits and not self._plan.config.trust_remote_code:
            savings = (self._fp8, self._fp8 | self._fp8_cache, self._int4, self._int4 | self._fp8_cache)
            yield next(filter(None, (self._squeezed(splits[-1] | saving) for saving in savings)), None)

    def candidates(self) -> Iterator[Changes | None]:
        plan = self._plan
        if plan.gpu and not plan.machine.name and not plan.replicas:  # Ray chooses their cards
            for index in range(len(plan.machine.usable_gpus())):
                yield {"device": f"cuda:{index}"}
        may_move = not (plan.replicas and plan.replicas.gpus_each is not None)
        yield from self._split() if may_move else ()
        yield {"draft_model": "none"} if plan.config.draft_model else None
        yield self._pooled({})
        yield self._fp8
        yield self._fp8_cache
        yield self._fp8 | self._fp8_cache
        yield self._shorter({})
        yield self._fewer({})
        yield self._squeezed(self._fp8)
        yield self._squeezed(self._fp8 | self._fp8_cache)
        yield self._int4
        yield self._squeezed(self._int4) or self._squeezed(self._int4 | self._fp8_cache)
        whole: Changes = {"tensor_parallel_size": 1} if plan.config.tensor_parallel_size > 1 else {}
        if plan.gpu and (plan.config.offload != "auto" or whole):
            yield {"offload": "auto", **(whole if may_move else {})}
        yield self._smaller_model()
        if not may_move or plan.fits:
            return
        yield whole  # on a CPU, where each rank is one more process
        yield {"device": "cpu", **whole} if plan.gpu and plan.machine.free_memory is not None else None


def find_alternatives(planner: Planner, plan: Plan) -> list[Alternative]:
    """For a plan that fits by offloading unasked, they keep the model whole on GPUs. Any other that fits has none."""
    if plan.fits and not (plan.offload and plan.config.offload == "auto"):
        return []
    search = _Search(planner, plan)
    found = list(filter(None, [None if plan.fits else search.fewer_replicas()]))
    for changes in filter(None, search.candidates()):
        # Changes that include all of an earlier alternative's give up more, for no gain.
        is_redundant = any(other.changes.items() <= changes.items() for other in found)
        if not is_redundant and (alternative := search.fitting(changes)):
            found.append(alternative)
    return found[:_MOST_OFFERED]
