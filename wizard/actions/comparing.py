"""`llama bench --quantization A,B`: measures several quantizations of one model, and recommends one."""

import gc
import re
import shlex
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import with_answers
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.providers.quantization import shortest_name
from llama_wizard.units import counted, format_bytes
from llama_wizard.wizard import output
from llama_wizard.wizard.actions import benchmark
from llama_wizard.wizard.actions.sizing import is_this_release
from llama_wizard.wizard.plan.fit import planner_for

if TYPE_CHECKING:
    from llama_wizard.providers.reference.quantizer.quality import Quality

CLOSE_KL = 0.02  # a rule of thumb: it parts 8 bits from 4 on the models that we have measured
_SPEED_NOISE = 0.1  # runs of one model differ by about this much
_SEPARATOR = re.compile(r",(?![^{]*\})")  # not a comma inside {type: int4, group_size: 32}


@dataclass
class Result:
    """One quantization's measurements."""

    quantization: str
    weights_bytes: int
    speeds: dict[str, Any]
    quality: "Quality | None" = None

    @property
    def decode(self) -> float:
        return float(self.speeds["decode_tokens_per_second"])


def listed(text: str) -> list[str]:
    return [word.strip() for word in _SEPARATOR.split(text) if word.strip()]


def recommend(results: list[Result]) -> tuple[Result, str] | None:
    """The best and why, or None without accuracy: by speed alone, the coarsest would always win."""
    kl = {each.quantization: each.quality.kl for each in results if each.quality}
    measured = sorted((each for each in results if each.quality), key=lambda each: kl[each.quantization])
    if not measured:
        return None
    close = [each for each in measured if kl[each.quantization] <= CLOSE_KL]
    if not close:
        return measured[0], f"none is within a KL of {CLOSE_KL}, and it comes closest"
    if len(close) == 1:
        return close[0], f"no other is within a KL of {CLOSE_KL}"
    fastest = max(close, key=lambda each: each.decode)
    best = next(each for each in close if each.decode >= (1 - _SPEED_NOISE) * fastest.decode)
    if best is fastest:
        return best, f"it writes fastest of those within a KL of {CLOSE_KL}"
    return best, f"it is more exact than {fastest.quantization}, and writes within {_SPEED_NOISE:.0%} of its speed"


def _measure(distribution: Distribution, name: str, rounds: int) -> Result:
    output.say(f"Measuring {name}...", "bold")
    try:
        speeds = benchmark.measure_speeds(distribution, rounds)
    finally:
        gc.collect()  # frees the weights before the next are loaded
    plan = planner_for(distribution).plan(benchmark.config_of(distribution))
    return Result(name, sum(need.weights_bytes for need in plan.needs), speeds)


def _add_quality(results: list[Result], variants: dict[str, Distribution]) -> None:
    from llama_wizard.providers.reference.quantizer import quality

    configs = [benchmark.config_of(variants[result.quantization]) for result in results]
    output.say("Measuring accuracy against the unquantized model...", "bold")
    with output.TerminalReporter() as reporter:
        try:
            qualities = quality.measure_each(configs, benchmark.prose_tokens(configs[0]), reporter)
            for result, measured in zip(results, qualities, strict=True):
                result.quality = measured
        except MachineError as error:  # the unquantized model may not fit, and the speeds still stand
            reporter.warn(f"Accuracy was not measured. {error.problem}")


def _cells(result: Result) -> dict[str, str]:
    speeds = result.speeds
    cells = {
        "QUANTIZATION": result.quantization,
        "SIZE": format_bytes(result.weights_bytes),
        "PREFILL": f"{speeds['prefill_tokens_per_second']:.0f}",
        "DECODE": f"{result.decode:.1f}",
    }
    if batched := speeds["batched_decode_tokens_per_second"]:
        cells["BATCH"] = f"{batched:.1f}"
    if quality := result.quality:
        cells["KL"] = f"{quality.kl:.4f}"
        cells["PERPLEXITY"] = f"{quality.perplexity / quality.reference_perplexity - 1:+.1%}"
    return cells


def _meanings(result: Result) -> dict[str, str]:
    tokens = counted(result.quality.tokens if result.quality else 0, "token")
    return {
        "SIZE": "The weights in memory.",
        "PREFILL": "Tokens a second while it reads your prompt.",
        "DECODE": "Tokens a second while it writes the answer.",
        "BATCH": f"The same for {result.speeds['streams']} answers at once, added up.",
        "KL": f"How far its predictions are from the unquantized model's, on {tokens} of English prose. "
        f"0 is the same, and we count up to {CLOSE_KL} as close.",
        "PERPLEXITY": "How much worse it predicts that prose. A percent or two either way is chance.",
    }


def _print_advice(results: list[Result], target: str) -> None:
    def say(text: str = "", label: str = "") -> None:
        output.say(text, label=label, to=output.results)

    if not (advice := recommend(results)):
        say("Without accuracy, there is no recommendation. As a rule, 8 bits are close to the original and 4 are not.")
        return
    best, reason = advice
    say(f"{best.quantization}, since {reason}.", "Recommended: ")
    smallest = min(results, key=lambda each: each.weights_bytes)
    if (saving := 1 - smallest.weights_bytes / best.weights_bytes) > _SPEED_NOISE:
        speed = f"{smallest.decode / best.decode:.1f} times the speed"
        cost = f", but its KL is {smallest.quality.kl:.2g}" if smallest.quality else ""
        say(f"If memory is short, {smallest.quantization} is {saving:.0%} smaller at {speed}{cost}.")
    flag = ["--quantization", best.quantization]
    command = ["configure", target, *flag, "--yes"] if store.exists(target) else ["run", target, *flag]
    say(f"To use it: `{shlex.join(['llama', *command])}`")


def _print(results: list[Result], target: str) -> None:
    rows = list(map(_cells, results))
    headers = list(rows[0])
    output.print_table([[row.get(header, "") for header in headers] for row in rows], headers)
    print()
    output.print_table([row for row in _meanings(results[0]).items() if row[0] in headers])
    print()
    _print_advice(results, target)


def _as_json(results: list[Result], left_out: dict[str, str]) -> dict[str, object]:
    advice = recommend(results)
    reports = [
        {
            "quantization": each.quantization,
            "weights_bytes": each.weights_bytes,
            **each.speeds,
            "quality": each.quality and asdict(each.quality),
        }
        for each in results
    ]
    best, reason = (advice[0].quantization, advice[1]) if advice else (None, None)
    return {"results": reports, "left_out": left_out, "recommended": best, "reason": reason}


def compare(
    distribution: Distribution, quantizations: list[str], rounds: int, with_quality: bool, as_json: bool, target: str
) -> None:
    """`target` is the user's word for the distribution. Every name is checked before anything is measured."""
    changed = [with_answers(distribution, {"quantization": name}) for name in quantizations]
    if not is_this_release(distribution):
        name = distribution.name
        raise BadInputError(
            f"The environment of {name} holds another release, which may not compare.",
            f"Run `llama install {name}`, or add `--environment current`.",
        )
    options = {"rounds": rounds, "with_quality": with_quality, "as_json": as_json, "target": target}
    if benchmark.measured_elsewhere(distribution, {**options, "quantizations": quantizations}):
        return
    variants = {
        shortest_name(benchmark.config_of(each).quantization): benchmark.without_speculation(each) for each in changed
    }
    results, left_out = [], {}
    for name, variant in variants.items():
        try:
            results.append(_measure(variant, name, rounds))
        except MachineError as error:
            left_out[name] = error.problem
            output.warn(f"{name} is left out. {error.problem}")
    if not results:
        raise MachineError("None of them can run here.", "`llama plan` says what would fit.")
    if with_quality:
        _add_quality(results, variants)
    if as_json:
        output.print_json(_as_json(results, left_out))
    else:
        output.say()
        _print(results, target)
