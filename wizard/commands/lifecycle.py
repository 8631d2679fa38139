"""Commands for a server in the background."""

from llama_wizard.wizard.flags import Commands

COMMANDS: Commands = {}
