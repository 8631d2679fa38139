"""The list under each question, with what each choice costs on this machine."""

import importlib.util
import os
from contextlib import suppress
from pathlib import Path

from llama_wizard.distributions import tools
from llama_wizard.distributions.build.prerequisites import unavailable_reason
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import with_answers
from llama_wizard.errors import UserError
from llama_wizard.model_names import is_local
from llama_wizard.providers.coercion import coerce
from llama_wizard.providers.local_model import LocalModelConfig
from llama_wizard.providers.reference.planner.plan import Plan
from llama_wizard.providers.registry import PROVIDERS
from llama_wizard.units import format_bytes, format_parameters
from llama_wizard.wizard import completion
from llama_wizard.wizard.prompting.options import Option, Suggestions
from llama_wizard.wizard.setup import accuracy, shelf
from llama_wizard.wizard.setup.advice import Advisor
from llama_wizard.wizard.setup.purposes import K

KEY_VARIABLE = "LLAMA_API_KEY"
_QUANTIZATIONS = {
    "fp8": "near the original",
    "int8": "nearer still",
    "int4": "clearly less exact",
    "none": "exact, as stored",
    "auto": "fp8, unless already quantized",
    "fp8_block": "as fp8, with a scale a block",
    "fp8_tensor": "as fp8, with one scale a matrix",
    "fp8_e5m2": "less exact than fp8, and no smaller",
    "bf16": "16-bit",
    "fp16": "16-bit",
    "fp32": "for checking; slow",
}
_THOSE_THAT_DIFFER = ("fp8", "int8", "int4", "none")
_CLEARLY_SMALLER = 0.85
_PLACES = {
    "current": ("here", "this Python; the quickest start"),
    "venv": ("venv", "packages of its own, safe from upgrades"),
    "conda": ("conda", "a Python of its own too"),
    "docker": ("docker", "an isolated image, to run anywhere"),
}
_LENGTHS = tuple(size * K for size in (2, 4, 8, 16, 32, 64, 128, 256))
_BATCHES = (1, 2, 4, 8, 16, 32, 64)


def in_k(tokens: int) -> str:
    return str(tokens) if tokens % K else f"{tokens // K}k"


def _fit(advisor: Advisor, offer: shelf.Offer) -> str:
    """Nothing, for a model that simply fits."""
    plan = offer.plan
    if plan.fits and not plan.offload:
        return ""
    if not plan.facts.inventory.scheme:
        with suppress(UserError):
            plan = shelf.plan_with(advisor.here, offer, quantization="int4")
    if not plan.fits:
        return "too big"
    return "partly on the CPU" if plan.offload else "needs int4"


def _model(advisor: Advisor, offer: shelf.Offer, recommended: str) -> Option:
    entry, spec = offer.entry, offer.plan.facts.spec
    marks = [
        "recommended" if offer.model == recommended else "",
        _fit(advisor, offer),
        "slow path" if spec.fallback else "",
        "on disk" if offer.is_on_disk else "gated" if entry and entry.gated else "",
        "base model" if entry and not entry.chat else "",
    ]
    note = "; ".join(filter(None, (", ".join(filter(None, marks)), entry.good_for if entry else "")))
    cells = (format_parameters(offer.parameters), in_k(spec.context))
    return Option(offer.model, note, label=entry.name if entry else "", cells=cells)


def _models(advisor: Advisor, model: str, recommended: str) -> Suggestions:
    offers = shelf.offers(advisor.here, (model,)) if is_local(model) else advisor.offers
    return Suggestions([_model(advisor, offer, recommended) for offer in offers], headers=("size", "context"))


def _weights_bytes(plan: Plan) -> int:
    return plan.weights_bytes


def _unusable(plan: Plan) -> str | None:
    wanted, held = plan.config.quantization.scheme(), plan.decision.scheme
    if wanted and wanted.is_quantized and not held.is_quantized:
        return "needs the C kernels: see `llama doctor`"
    if wanted and wanted.format == "bf16" != held.format and plan.gpu:
        return "this GPU has no bf16"
    return f"too big for {format_bytes(plan.fullest.free_bytes or 0)} free" if plan.fullest.share > 1 else None


def _quantization(name: str, plan: Plan, as_stored: Plan | None) -> Option:
    """`as_stored` is the plan of a model that is quantized already, left as it is."""
    note, is_extra = _QUANTIZATIONS[name], name not in _THOSE_THAT_DIFFER
    error = accuracy.MEAN_KL.get(name, "-")
    if as_stored:
        is_same = plan.decision.scheme == as_stored.decision.scheme
        is_smaller = _weights_bytes(plan) < _CLEARLY_SMALLER * _weights_bytes(as_stored)
        note = (
            "as the model is stored"
            if is_same
            else "rounded again, so less exact"
            if is_smaller
            else "converted, and no more exact"
        )
        is_extra = name != "auto" and (is_extra or not is_smaller)
    if plan.facts.stored_as.is_mostly_experts and plan.decision.scheme.is_quantized:
        note = f"its experts stay in {plan.decision.cache}"
    if plan.offload:
        note = f"partly on the CPU; {note}"
    speed = plan.tokens_per_second
    cells = (format_bytes(_weights_bytes(plan)), f"{speed:.{int(speed < 9.95)}f}" if speed else "-")
    return Option(name, note, _unusable(plan), cells=cells if as_stored else (*cells, error), is_extra=is_extra)


def _quantizations(advisor: Advisor, distribution: Distribution) -> Suggestions:
    def planned(name: str) -> Plan | None:
        # Whether it can fit at all, since the length and the batch are still to come.
        return advisor.plan(distribution, quantization=name, max_seq_len=2, max_batch_size=1)

    automatic = planned("auto")
    as_stored = automatic if automatic and automatic.facts.inventory.scheme else None
    options = []
    for name in dict.fromkeys(["auto", *_QUANTIZATIONS] if as_stored else _QUANTIZATIONS):
        is_extra = name not in _THOSE_THAT_DIFFER
        try:
            coerce(type(distribution.provider), distribution.provider.model_dump() | {"quantization": name})
        except UserError:
            options.append(Option(name, unavailable=f"not with {distribution.provider.type}", is_extra=is_extra))
            continue
        plan = planned(name)
        options.append(
            _quantization(name, plan, as_stored) if plan else Option(name, _QUANTIZATIONS[name], is_extra=is_extra)
        )
    if not automatic:
        return Suggestions(options)
    if as_stored:  # our figures are for rounding the original weights
        return Suggestions(options, headers=("weights", "tokens/s"))
    return Suggestions(options, headers=("weights", "tokens/s", "error"), footnote=accuracy.FOOTNOTE)


def _sizes(advisor: Advisor, distribution: Distribution, key: str, default: str) -> Suggestions:
    """The usual values of max_seq_len or max_batch_size, each with the memory that it leads to."""
    if not (plan := advisor.plan(distribution)):
        return Suggestions()
    context, is_length = plan.facts.spec.context, key == "max_seq_len"
    values = {*(size for size in _LENGTHS if size < context), context} if is_length else set(_BATCHES)
    options = [] if is_length else [Option("auto", "1 to chat, and 4 to serve", cells=("",))]
    for value in sorted(values | ({int(default)} if default.isdigit() else set())):
        if sized := advisor.plan(distribution, **{key: value}):
            note = (
                "too much"
                if sized.fullest.share > 1
                else "the model's whole context"
                if is_length and value == context
                else ""
            )
            options.append(
                Option(str(value), note, label=in_k(value), cells=(format_bytes(sized.fullest.total_bytes),))
            )
    return Suggestions(options, headers=("memory",))


def _place(kind: str, distribution: Distribution) -> Option:
    from llama_wizard.distributions.build.recipe import Recipe

    label, note = _PLACES[kind]
    if kind == "current":
        try:
            distribution.provider.check_installed()
        except UserError:
            return Option(kind, note, f"lacks {distribution.provider.type}", label, cells=("", ""))
        return Option(kind, note, label=label, cells=("none", "ready"))
    try:
        # An image holds the packages in both of its stages.
        size = Recipe.of(with_answers(distribution, {"environment": kind})).disk_bytes() * (
            2 if kind == "docker" else 1
        )
    except UserError as error:
        return Option(kind, note, error.problem, cells=("", ""))
    if kind == "venv":
        tool, missing = ("venv", None) if importlib.util.find_spec("ensurepip") else ("", "needs python3-venv")
    else:
        found = map(tools.locate, tools.CONDA_TOOLS if kind == "conda" else tools.ENGINES)
        tool, missing = Path(next(filter(None, found), "")).stem, unavailable_reason(kind)
    return Option(kind, note, missing, cells=(format_bytes(size), "missing" if missing else f"has {tool}"))


def _hosts(distribution: Distribution) -> Suggestions:
    variable = distribution.server.key_variable or KEY_VARIABLE
    state = "" if os.environ.get(variable) else ", which you must export first"
    return Suggestions(
        [
            Option("127.0.0.1", "and any proxy or tunnel on it", label="this machine"),
            Option("0.0.0.0", f"clients need the key in {variable}{state}", label="the network"),
        ]
    )


def _provider(name: str) -> Option:
    try:
        return Option(name, PROVIDERS[name].summary)
    except UserError as error:
        return Option(name, unavailable=error.problem)


def choices_for(key: str, default: str, distribution: Distribution, advisor: Advisor, recommended: str) -> Suggestions:
    config = distribution.provider
    if key == "environment":
        options = [_place(kind, distribution) for kind in _PLACES]
        return Suggestions(
            options, headers=("disk", "tools"), footnote="Disk is about what the build needs, besides the model."
        )
    if key == "host":
        return _hosts(distribution)
    if key == "provider":
        return Suggestions(list(map(_provider, PROVIDERS)))
    if isinstance(config, LocalModelConfig):
        if key == "model":
            return _models(advisor, config.model, recommended)
        if key == "quantization":
            return _quantizations(advisor, distribution)
        if key in ("max_seq_len", "max_batch_size"):
            return _sizes(advisor, distribution, key, default)
    return Suggestions(list(map(Option, completion.WORDS.get(key, ()))))
