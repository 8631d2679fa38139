"""Commands that predict, and that check the prediction."""

from typing import Annotated

import typer

from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.wizard import completion
from llama_wizard.wizard.flags import AsJson, Commands, Flags, Target, with_field_flags

Hardware = Annotated[
    str | None,
    typer.Option(
        metavar="SPEC", help="Another machine: h100, rtx4090, 4xt4, cpu:16gb.", autocompletion=completion.hardware
    ),
]


@with_field_flags
def plan(flags: Flags, target: Target, hardware: Hardware = None, as_json: AsJson = False) -> None:
    """Say whether a model fits, before downloading it."""
    from llama_wizard.providers.engines import engine_here, engine_of
    from llama_wizard.providers.reference.config import ReferenceConfig
    from llama_wizard.providers.reference.planner.alternatives import find_alternatives
    from llama_wizard.providers.reference.planner.machines import read_hardware
    from llama_wizard.wizard import output
    from llama_wizard.wizard.actions.choosing import target_to_run
    from llama_wizard.wizard.actions.sizing import sized
    from llama_wizard.wizard.plan import encoders, fit, report

    machine = None if hardware is None else read_hardware(hardware)
    distribution = target_to_run(target, flags, machine)
    kind = distribution.provider.type
    if kind == "vllm":
        fix = "With `--provider reference`, this sizes the same model on the bundled engine."
        raise BadInputError("vLLM takes a fixed share of each GPU, and plans within it by itself.", fix)
    if isinstance(distribution.provider, ReferenceConfig) and (description := distribution.provider.encoder()):
        machine = fit.planner_for(distribution, machine).machine
        estimate = encoders.plan_encoder(distribution.provider, description, machine)
        estimate.show(as_json)
        raise typer.Exit(MachineError.exit_code if estimate.shortfall else 0)
    if not (config := engine_of(distribution.provider)):
        raise BadInputError(
            f"The provider is {kind}, so the model takes no memory here and there is nothing to plan.",
            "`llama doctor` with the same target checks that it answers.",
        )
    if not engine_here(distribution.provider):
        output.say("This is the plan for one replica.", "dim")
    planner = fit.planner_for(distribution, machine)
    planned = planner.plan(engine_of(sized(distribution, planner=planner).provider) or config)
    alternatives = find_alternatives(planner, planned)
    if as_json:
        output.print_json(report.plan_json(planned, alternatives))
    else:
        report.print_plan(planned, alternatives)
    if not planned.fits:
        raise typer.Exit(MachineError.exit_code)


@with_field_flags
def doctor(
    flags: Flags,
    target: Annotated[
        str | None,
        typer.Argument(help="A model or distribution to start and check.", autocompletion=completion.targets),
    ] = None,
    fill_cache: Annotated[
        bool | None,
        typer.Option("--fill-cache/--no-fill-cache", help="Fill the KV cache first. By default, if that is quick."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check this machine, or a model against its plan."""
    from llama_wizard.wizard.actions.choosing import target_to_run
    from llama_wizard.wizard.doctor import findings, machine, model

    if target is not None:
        examined = model.examine(target_to_run(target, flags), fill_cache)
    elif flags or fill_cache is not None:
        raise BadInputError("Those options are for a model, and none was given.", "Use `llama doctor TARGET`.")
    else:
        examined = findings.Report(list(machine.examine()))
    examined.show(as_json)
    if examined.has_failure:
        raise typer.Exit(MachineError.exit_code if target is None else 1)


COMMANDS: Commands = {"plan": plan, "doctor": doctor}
