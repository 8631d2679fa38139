"""The first question, which is asked before the planner and the configs are imported."""

from collections.abc import Callable

from llama_wizard.errors import UserError
from llama_wizard.wizard.prompting.options import BACK, Option, Suggestions
from llama_wizard.wizard.setup.purposes import CHAT, PURPOSES, Purpose, purpose_called
from llama_wizard.wizard.setup.screen import Screen
from llama_wizard.wizard.setup.steps import PURPOSE, steps_for
from llama_wizard.wizard.setup.view import View

_OPTIONS = [Option(purpose.name, purpose.note, label=purpose.label) for purpose in PURPOSES.values()]


def ask_purpose(screen: Screen, default: Purpose = CHAT, steps: Callable[[Purpose], list[str]] = steps_for) -> Purpose:
    """`steps` gives those that a purpose would lead to."""

    def view(answer: str) -> View:
        keys = steps(PURPOSES.get(answer, default))
        return View(
            title=f"Step 1 of {len(keys)}",
            answers=[(key, "") for key in keys],
            current=PURPOSE,
            advice="What is the model for? That sets the defaults, so Enter will do at every step.",
        )

    screen.show(view)
    # Only a pointer can choose a label, so where there is none the list gives the words to type.
    options = (
        _OPTIONS if screen.prompter.interactive else [Option(each.value, ": ".join(each.shown)) for each in _OPTIONS]
    )
    while True:
        answer = screen.ask(PURPOSE, default.name, Suggestions(options, PURPOSES.__contains__))
        if answer == BACK:
            screen.note("This is the first question.", "dim")
            continue
        try:
            return purpose_called(answer or default.name)
        except UserError as error:
            screen.note(str(error), "red")
