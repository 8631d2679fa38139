"""The wizard from start to end: hardware, questions, review, save, download, check, chat."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from llama_wizard import hardware
from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import Answers, default_answers, from_answers, to_answers
from llama_wizard.errors import UserError
from llama_wizard.generation import Sampling
from llama_wizard.providers.engines import task_of
from llama_wizard.providers.reference.kernels.machine import Machine
from llama_wizard.units import counted, format_bytes
from llama_wizard.wizard import output
from llama_wizard.wizard.flags import field_flags
from llama_wizard.wizard.plan import fit
from llama_wizard.wizard.prompting.options import BACK
from llama_wizard.wizard.prompting.prompters import InputEndedError, Prompter
from llama_wizard.wizard.setup import questions
from llama_wizard.wizard.setup.advice import Advisor
from llama_wizard.wizard.setup.form import Form, as_typed
from llama_wizard.wizard.setup.interview import Interview
from llama_wizard.wizard.setup.unfinished import Unfinished, find_unfinished

_OWN_OPTIONS = {"yes", "resume", "download", "force", "help"}  # of `llama setup`, which no field can take


@dataclass(frozen=True, kw_only=True)
class Switches:
    """The options of `llama setup` that are no field of the distribution."""

    accept: bool = False  # save without asking at the review
    resume: bool | None = None
    download: bool = True
    force: bool = False


def _show_hardware(machine: Machine) -> None:
    output.say("llama-wizard", "bold")
    rows = [
        ("  CPU", f"{hardware.processor_name()}, {counted(machine.threads, 'usable core')}"),
        ("  Memory", f"{format_bytes(machine.free_memory or 0)} free"),
        *([("  GPU", str(gpu)) for gpu in machine.gpus] or [("  GPU", "none found")]),
    ]
    output.print_table(rows, console=output.messages)
    if machine.gpus and not machine.usable_gpus():
        output.warn("The installed torch was not built for this GPU. `llama doctor` says how to mend that.")


def _starting_point(prompter: Prompter, name: str, resume: bool | None, model: str) -> Unfinished:
    if resume is not False and (found := find_unfinished(name)):
        distribution = from_answers(found.answers)
        described = f"the unfinished set-up of {distribution.name} ({distribution.provider.model})"
        if resume or (prompter.interactive and prompter.confirm(output.printable(f"Resume {described}?"), True)):
            return found
        if prompter.interactive:
            found.discard()
        else:  # a question that depends on earlier runs would shift a script's answers by a line
            output.say(f"Add --resume to continue {described}.")
    if store.exists(name):
        return Unfinished(name, to_answers(store.load(name)), replaces=name)
    return Unfinished(name, {"model": model, "quantization": "fp8"} | ({"name": name} if name else {}))


def repeating_command(distribution: Distribution, switches: Switches) -> list[str]:
    """With flags where they can say everything, so that it also works on a machine that lacks the file."""
    answers = to_answers(distribution)
    defaults = default_answers(distribution)
    changed = [key for key in answers if key != "name" and answers[key] != defaults.get(key)]
    if answers["provider"] != "reference":
        changed.append("provider")
    typed = {key: as_typed(distribution, key) for key in (*questions.main_questions(distribution), *changed)}
    if "max_batch_size" in typed and answers["max_batch_size"] is None:  # a number would fix what is left open
        typed["max_batch_size"] = "auto"
    ending = ["--force"] if switches.force else []
    if not switches.download:
        ending.append("--no-download")
    has_flags = typed.keys() <= {flag.key for flag in field_flags() if not flag.is_switch} - _OWN_OPTIONS
    if has_flags and from_answers({"name": distribution.name, **typed}) == distribution:
        return ["llama", "setup", distribution.name, *fit.as_flags(typed), "--yes", *ending]
    return ["llama", "install", str(store.path_of(distribution.name)), *ending]


def _conclude(distribution: Distribution, switches: Switches) -> None:
    output.say()
    output.say(f"The set-up is in {store.path_of(distribution.name)}")
    output.say("To repeat it with no questions:")
    output.say_command(repeating_command(distribution, switches))


def _wants_chat(prompter: Prompter) -> bool:
    try:
        output.say()
        return prompter.confirm("Chat now?", default=True)
    except InputEndedError:  # the set-up is done, so leaving here is no failure
        return False


def _install(prompter: Prompter, distribution: Distribution, state: Unfinished, switches: Switches) -> None:
    from llama_wizard.wizard import chat
    from llama_wizard.wizard.actions import installing
    from llama_wizard.wizard.actions.running import running

    provider = task = None
    starts = switches.download and distribution.provider.starts_alone
    with ExitStack() as stack:
        with installing.keeping_what_worked(distribution):
            installing.save(distribution)
            state.answers["name"] = state.replaces = distribution.name
            state.save()
            if switches.download:
                installing.repair(distribution)
            if switches.download and not starts:
                installing.finish_node(distribution)
            elif starts and installing.build(distribution):  # which has tried the model
                task = task_of(distribution.provider)
                installing.announce(distribution.name, task)
            elif starts:
                provider = stack.enter_context(running(distribution))
                task = installing.prove(provider, distribution.name)
            if starts:
                installing.record_proof(distribution)
        state.discard()
        _conclude(distribution, switches)
        if starts and not task and prompter.interactive and not switches.accept and _wants_chat(prompter):
            chat.converse(provider or stack.enter_context(running(distribution)), Sampling(), None)


def run_wizard(prompter: Prompter, name: str | None, flags: Answers, switches: Switches) -> None:
    advisor = Advisor()
    if name is not None:
        name = from_answers({"model": advisor.recommended, "name": name}).name
    _show_hardware(advisor.machine)
    state = _starting_point(prompter, name or "", switches.resume, advisor.recommended)
    form = Form(state)
    interview = Interview(prompter, form, advisor)
    form.apply_flags({**flags, **interview.ask_required(flags)})
    back = "Esc" if prompter.interactive else BACK
    output.say(f"Enter takes the default, and {back} goes back a question.", "dim")
    try:
        interview.settle_flags(may_ask=not switches.accept)
        interview.ask_remaining()
        distribution = interview.review(switches.accept, must_fit=switches.download and not switches.force)
        plan = advisor.plan(distribution)
        switches = replace(switches, force=bool(switches.download and plan and not plan.fits))
        _install(prompter, distribution, state, switches)
    except (KeyboardInterrupt, UserError):
        if state.path.exists():
            again = " ".join(filter(None, ("llama setup", state.subject, "" if prompter.interactive else "--resume")))
            output.say(f"Your answers are kept. `{again}` continues from here.")
        raise
