"""Leads through a gated model's licence and the Hub's login."""

import os

from llama_wizard.wizard import output
from llama_wizard.wizard.prompting.options import Option
from llama_wizard.wizard.prompting.prompters import Prompter
from llama_wizard.wizard.setup.form import Form

_STEPS = (
    Option("login", "paste a token"),
    Option("retry", "I have done both"),
    Option("another", "choose another model"),
    Option("later", "save the set-up, and download later"),
)


def _log_in(token: str) -> None:
    """huggingface_hub keeps the token, where `hf auth login` would. We keep nothing."""
    from huggingface_hub import login

    if not (token.isascii() and token.isprintable() and len(token.split()) == 1):
        output.say("That is not a token. A token is one word, and starts with hf_.", "red")
        return
    try:
        login(token)
    except Exception as error:  # only its type is shown, since its text can hold the token
        output.say(f"Can't log in with that token ({type(error).__name__}). Check it, and the network.", "red")
        return
    output.say("Logged in.", "green")
    if os.environ.get("HF_TOKEN"):
        output.warn("HF_TOKEN is set, and is used in place of this login. Unset it, and run `llama setup` again.")


def gain_access(prompter: Prompter, form: Form, model: str, revision: str | None) -> bool:
    """False if the user would rather choose another model."""
    while (model, revision) in form.gated:
        output.say()
        output.say(f"1. Accept the licence at https://huggingface.co/{model}")
        output.say("2. Make a token that can read at https://huggingface.co/settings/tokens")
        step = prompter.choose("Access", _STEPS)
        if step in ("another", "later"):
            return step == "later"
        if step == "login":
            _log_in(prompter.secret("token"))
        form.look_up_again(model, revision)
        if (model, revision) not in form.gated:
            output.say(f"The Hub no longer refuses {model}.", "green")
    return True
