"""The wizard from start to end: purpose, questions, review, save, download, check, use.

The configs and the planner take most of the start-up time, so a plain `llama` imports them after its first question.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from llama_wizard.errors import UserError
from llama_wizard.wizard import output
from llama_wizard.wizard.prompting.prompters import Prompter
from llama_wizard.wizard.setup.opening import ask_purpose
from llama_wizard.wizard.setup.purposes import purpose_called
from llama_wizard.wizard.setup.screen import Screen, screen_for
from llama_wizard.wizard.setup.switches import Switches
from llama_wizard.wizard.setup.unfinished import Unfinished, find_unfinished, may_have_unfinished


def _starting_point(screen: Screen, name: str | None, resume: bool | None) -> tuple[Unfinished, bool]:
    """The answers to start from, and whether this is a new set-up. A new one has no model yet."""
    from llama_wizard.distributions import store
    from llama_wizard.distributions.file.answers import from_answers, to_answers

    name = "" if name is None else from_answers({"model": "any/model", "name": name}).name
    if resume is not False and (found := find_unfinished(name)):
        distribution = from_answers(found.answers)
        described = f"the unfinished set-up of {distribution.name} ({distribution.provider.model})"
        may_ask = screen.prompter.interactive
        if resume or (may_ask and screen.confirm(output.printable(f"Resume {described}?"), True)):
            return found, False
        if may_ask:
            found.discard()
        else:  # a question that depends on earlier runs would shift a script's answers by a line
            screen.note(f"Add --resume to continue {described}.")
    if store.exists(name):
        return Unfinished(name, to_answers(store.load(name)), replaces=name), False
    return Unfinished(name, {"quantization": "fp8"} | ({"name": name} if name else {})), True


def run_wizard(prompter: Prompter, name: str | None, flags: Mapping[str, object], switches: Switches) -> None:
    purpose = purpose_called(switches.purpose) if switches.purpose is not None else None
    state = None
    try:
        with closing(screen_for(prompter)) as screen:
            has_nothing_to_check = name is None and not flags and not may_have_unfinished()
            if screen.has_person and has_nothing_to_check and not purpose:
                purpose = ask_purpose(screen)
            from llama_wizard.wizard.setup.interview import Interview
            from llama_wizard.wizard.setup.review import Review

            state, is_new = _starting_point(screen, name, switches.resume)
            interview = Interview(screen, state, switches)
            interview.begin(flags, purpose, is_new)
            review = Review(screen, interview)
            distribution = review.run(switches.accept, must_fit=switches.download and not switches.force)
        from llama_wizard.wizard.setup.finishing import finish

        if prompter.interactive:  # the screen has erased itself
            review.print_summary()
        plan = interview.draft.plan()
        switches = replace(switches, force=bool(switches.download and plan and not plan.fits))
        finish(distribution, state, switches, prompter if screen.has_person and not switches.accept else None)
    except (KeyboardInterrupt, UserError):
        if state and state.path.exists():
            again = " ".join(filter(None, ("llama setup", state.subject, "" if prompter.interactive else "--resume")))
            output.say(f"Your answers are kept. `{again}` continues from here.")
        raise
