"""Bare `llama`: a menu of the saved set-ups at a terminal, and otherwise the wizard."""

import sys
from typing import TYPE_CHECKING

from llama_wizard.errors import UserError
from llama_wizard.files import home
from llama_wizard.wizard import output
from llama_wizard.wizard.commands import lifecycle, setup
from llama_wizard.wizard.prompting.options import Option

if TYPE_CHECKING:
    from llama_wizard.wizard.actions.states import SavedState
    from llama_wizard.wizard.prompting.prompters import Prompter


def option_of(saved: "SavedState") -> Option:
    model = f"{saved.short_model} {saved.quantization}".strip()
    return Option(saved.name, f"{saved.state}, port {saved.shown_port}, {model}")


def _actions(saved: "SavedState") -> list[Option]:
    from llama_wizard.wizard.actions.states import ON_DEMAND, STOPPED

    actions = [Option("chat", "Talk to it here")] if saved.can_chat else []
    if saved.state == STOPPED:
        place = f"port {saved.port}" if saved.port else "any free port"
        actions.append(Option("start", f"Serve it in the background, on {place}"))
    elif not saved.is_shared:
        actions.append(Option("stop", "Stop its server"))
    elif saved.state != ON_DEMAND:
        actions.append(Option("stop", "Unload it until the next request"))
    return [*actions, Option("change", "Go through its settings"), Option("back")]


def _act(prompter: "Prompter", saved: "SavedState") -> bool:
    """Returns whether to show the menu again."""
    action = prompter.choose(saved.name, _actions(saved))
    if action == "chat":
        from llama_wizard.wizard.chat import chat_with

        chat_with(saved.distribution)
        return False
    if action == "change":
        setup.start_wizard(saved.name, {})
        return False
    try:
        if action == "start":
            lifecycle.start({}, [saved.name])
        elif action == "stop":
            lifecycle.stop(saved.name)
    except UserError as error:  # the menu can mend it, as by stopping what holds the port
        output.show_error(error)
    return True


def _menu() -> None:
    from llama_wizard.distributions import store
    from llama_wizard.wizard.actions.states import saved_states
    from llama_wizard.wizard.prompting.prompters import InputEndedError, make_prompter

    prompter = make_prompter()
    new, leave = store.unused_name("new"), store.unused_name("quit")  # a set-up may be called either
    while True:
        states = {saved.name: saved for saved in saved_states()}
        options = [*map(option_of, states.values()), Option(new, "Set up another model"), Option(leave)]
        try:
            choice = prompter.choose("Your set-ups", options)
        except InputEndedError:
            return
        if choice == new:
            setup.start_wizard(None, {})
        if choice not in states or not _act(prompter, states[choice]):
            return


def open_home() -> None:
    """Piped answers always meet the wizard's questions, whatever is saved."""
    # Looking in the folder first spares a newcomer the import of every config before the first question.
    if sys.stdin.isatty() and sys.stderr.isatty() and any(home().glob("distributions/*")):
        from llama_wizard.distributions import store

        if store.names():
            _menu()
            return
    setup.start_wizard(None, {})
