"""Whether a plan fits, in words: the memory bar, the shortfall and the alternatives."""

import shlex
from collections.abc import Mapping

from llama_wizard import hub
from llama_wizard.distributions.config import Distribution
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.providers.engines import engine_here, replicas_of
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.machine import Machine, this_machine
from llama_wizard.providers.reference.planner.alternatives import Alternative, find_alternatives
from llama_wizard.providers.reference.planner.copies import smaller_download
from llama_wizard.providers.reference.planner.plan import Plan, Planner
from llama_wizard.units import counted, format_bytes, format_speed
from llama_wizard.wizard import output
from llama_wizard.wizard.plan.encoders import require_encoder_fit

_BAR_WIDTH = 16
_FORCE = "`--force` goes on regardless."


def as_flags(changes: Mapping[str, object]) -> list[str]:
    return [word for key, value in changes.items() for word in (f"--{key.replace('_', '-')}", str(value))]


def planner_for(distribution: Distribution, machine: Machine | None = None) -> Planner:
    machine = machine or this_machine(uses_our_torch=distribution.environment.type == "current")
    return Planner(machine).counting(replicas_of(distribution.provider))


def offload_line(plan: Plan) -> str | None:
    if not plan.offload:
        return None
    speed = plan.tokens_per_second
    expected = f" Expect about {format_speed(speed)}." if speed else ""
    return f"The CPU runs {plan.offload} ({format_bytes(plan.offload.weights_bytes)}), and the GPU the rest.{expected}"


def show_memory(plan: Plan) -> None:
    need = plan.fullest
    amounts = f"{format_bytes(need.total_bytes)} of {format_bytes(need.free_bytes or 0)} free"
    style = "red" if need.share > 1 else "yellow" if need.share > 0.9 else "green"
    label = "Memory " if need.device == "cpu" else "GPU memory "
    output.say(f"{output.meter(need.share, _BAR_WIDTH)} {amounts}{', too much' * (need.share > 1)}", style, label, "")
    if line := offload_line(plan):
        output.say(line, "yellow")


def shortfall(plan: Plan) -> str:
    need, faults = plan.fullest, []
    if need.share > 1:
        where = plan.gpu.name if plan.gpu and need.device != "cpu" else "system"
        card = f" on {need.device}" if need.device != "cpu" and plan.config.tensor_parallel_size > 1 else ""
        faults.append(
            f"it needs {format_bytes(need.total_bytes)} of {where} memory{card}, "
            f"which is {format_bytes(need.total_bytes - (need.free_bytes or 0))} more than is free"
        )
    if plan.missing_gpus:
        faults.append(f"it needs {counted(plan.missing_gpus, 'more GPU')}")
    if not plan.fits_on_disk:
        faults.append(
            f"its download is {format_bytes(plan.download_bytes)}, and {hub.cache_folder()} has "
            f"{format_bytes(plan.free_disk or 0)} free (HF_HOME can name another disk)"
        )
    copies = f" as {plan.replicas.count} replicas" if plan.replicas and plan.replicas.count > 1 else ""
    return f"{plan.config.model} does not fit{copies}: {'; and '.join(faults)}."


def refusal(plan: Plan, alternatives: list[Alternative], can_force: bool = True) -> MachineError:
    lines = [f"  {shlex.join(as_flags(alternative.changes))}" for alternative in alternatives]
    advice = ["Any of these fits:", *lines] if lines else ["Free some memory or disk."]
    return MachineError(shortfall(plan), "\n".join(advice + [_FORCE] * can_force))


def require_fit(distribution: Distribution, force: bool) -> None:
    """Passes a model that runs elsewhere, and one whose sizes can't be fetched yet."""
    if isinstance(distribution.provider, ReferenceConfig) and distribution.provider.task:
        require_encoder_fit(distribution.provider, planner_for(distribution).machine, force)
        return
    if not (config := engine_here(distribution.provider)):
        return
    planner = planner_for(distribution)
    try:
        plan = planner.plan(config)
    except hub.ModelUnreachableError as error:
        output.warn(f"Whether it fits is not known yet. {error.problem}")
        return
    except MachineError as error:
        if not force:
            raise MachineError(error.problem, f"{error.fix} {_FORCE}") from error
        output.warn(error.problem)
        return
    if missing := plan.missing_files:
        raise BadInputError(f"{config.model} has no {missing}.", "Copy the rest of the model's files into it.")
    if offer := smaller_download(plan):
        output.say(offer, "yellow")
    if plan.fits:
        show_memory(plan)
    elif force:
        output.warn(shortfall(plan))
    else:
        raise refusal(plan, find_alternatives(planner, plan))
