"""Leads through a gated model's licence and the Hub's login."""

import os

from llama_wizard.wizard.prompting.options import Option
from llama_wizard.wizard.setup.form import Form
from llama_wizard.wizard.setup.screen import Screen

_STEPS = (
    Option("login", "paste a token"),
    Option("retry", "I have done both"),
    Option("another", "choose another model"),
    Option("later", "save the set-up, and download later"),
)


def _log_in(screen: Screen, token: str) -> None:
    """huggingface_hub keeps the token, where `hf auth login` would. We keep nothing."""
    from huggingface_hub import login

    if not (token.isascii() and token.isprintable() and len(token.split()) == 1):
        screen.note("That is not a token. A token is one word, and starts with hf_.", "red")
        return
    try:
        login(token)
    except Exception as error:  # only its type is shown, since its text can hold the token
        screen.note(f"Can't log in with that token ({type(error).__name__}). Check it, and the network.", "red")
        return
    screen.note("Logged in.", "green")
    if os.environ.get("HF_TOKEN"):
        screen.warn("HF_TOKEN is set, and is used in place of this login. Unset it, and run `llama setup` again.")


def gain_access(screen: Screen, form: Form, model: str, revision: str | None) -> bool:
    """False if the user would rather choose another model."""
    while (model, revision) in form.gated:
        screen.note(f"1. Accept the licence at https://huggingface.co/{model}")
        screen.note("2. Make a token that can read at https://huggingface.co/settings/tokens")
        step = screen.choose("Access", _STEPS, escape="another")
        if step in ("another", "later"):
            return step == "later"
        if step == "login":
            _log_in(screen, screen.secret("token"))
        form.look_up_again(model, revision)
        if (model, revision) not in form.gated:
            screen.note(f"The Hub no longer refuses {model}.", "green")
    return True
