"""The command that writes a quantized checkpoint."""

from llama_wizard.wizard.flags import Commands

COMMANDS: Commands = {}
