"""The wizard from start to end: hardware, questions, review, save, download, check, chat."""

from llama_wizard import hardware
from llama_wizard.distributions import store
from llama_wizard.distributions.answers import Answers, from_answers, to_answers
from llama_wizard.errors import UserError
from llama_wizard.generation import Sampling
from llama_wizard.units import counted, format_bytes
from llama_wizard.wizard import output
from llama_wizard.wizard.interview import Interview, first_answers
from llama_wizard.wizard.prompters import InputEndedError, Prompter
from llama_wizard.wizard.unfinished import Unfinished, find_unfinished


def _show_hardware() -> None:
    output.say("llama-wizard", "bold")
    rows = [
        ("  CPU", f"{hardware.processor_name()}, {counted(hardware.usable_threads(), 'usable core')}"),
        ("  Memory", f"{format_bytes(hardware.available_memory())} free"),
        *([("  GPU", str(gpu)) for gpu in hardware.nvidia_gpus()] or [("  GPU", "no NVIDIA GPU found")]),
    ]
    for label, value in rows:
        output.say(value, label=f"{label:10}", label_style="")


def _starting_point(prompter: Prompter, name: str, resume: bool | None) -> Unfinished:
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
    return Unfinished(name, first_answers() | ({"name": name} if name else {}))


def _wants_chat(prompter: Prompter) -> bool:
    try:
        return prompter.confirm("Chat now?", default=True)
    except InputEndedError:  # the set-up is done, so leaving here is no failure
        return False


def run_wizard(
    prompter: Prompter, name: str | None, flags: Answers, *, accept: bool, resume: bool | None, download: bool
) -> None:
    if name is not None:
        name = from_answers({**first_answers(), "name": name}).name
    _show_hardware()
    state = _starting_point(prompter, name or "", resume)
    interview = Interview(prompter, state)
    interview.apply_flags(flags)
    try:
        interview.ask_remaining()
        distribution = interview.review(accept)

        from llama_wizard.wizard import chat, installing  # not needed for the first question

        installing.save(distribution)
        state.answers["name"] = state.replaces = distribution.name
        state.save()
        if not download:
            state.discard()
            return
        installing.build(distribution)
        with installing.running(distribution) as provider:
            installing.prove(provider, distribution.name)
            state.discard()
            if prompter.interactive and not accept and _wants_chat(prompter):
                chat.converse(provider, Sampling(), None)
    except (KeyboardInterrupt, UserError):
        if state.path.exists():
            again = " ".join(filter(None, ("llama setup", state.subject, "" if prompter.interactive else "--resume")))
            output.say(f"Your answers are kept. `{again}` continues from here.")
        raise
