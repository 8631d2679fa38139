"""Puts a finished set-up to use: a chat, a server in the background, a service, or a tool's settings."""

import os
import shlex
import shutil
import sys

from llama_wizard.distributions.config import Distribution
from llama_wizard.errors import UserError
from llama_wizard.server.config import ServerConfig
from llama_wizard.wizard import chat, output
from llama_wizard.wizard.actions import connecting, services, serving
from llama_wizard.wizard.actions.tool_settings import TOOLS
from llama_wizard.wizard.plan import fit
from llama_wizard.wizard.prompting.options import BACK, Option
from llama_wizard.wizard.prompting.prompters import InputEndedError, Prompter
from llama_wizard.wizard.setup.form import as_typed

_FINISH = "finish"


def _tools() -> list[Option]:
    """Those that are installed come first."""
    found = {name for name in TOOLS if name != "continue" and shutil.which(name)}  # Continue lives in an editor
    names = sorted(TOOLS, key=lambda name: name not in found)
    return [Option(name, "installed" if name in found else "", label=TOOLS[name].title) for name in names]


class Ending:
    """`made` is the new distribution, and then its embeddings model if it has one."""

    def __init__(self, prompter: Prompter, made: list[Distribution], generates: bool) -> None:
        self._prompter = prompter
        self._main = made[0]
        self._names = [each.name for each in made]
        self._generates = generates
        # A server of several models takes its address and key from flags alone.
        usual = ServerConfig()
        changed = [key for key, value in self._main.server if value != getattr(usual, key)] if made[1:] else []
        self._flags = {key: as_typed(self._main, key) for key in changed}

    def _command(self, *words: str) -> str:
        return shlex.join(["llama", *words, *self._names, *fit.as_flags(self._flags)])

    def _options(self) -> list[Option]:
        variable = self._main.server.key_variable
        no_key = (
            f"export {variable}, then: {self._command('start')}" if variable and not os.environ.get(variable) else None
        )
        manager = "launchctl" if sys.platform == "darwin" else "systemctl"
        no_manager = None if shutil.which(manager) else f"needs {manager}"
        options = [
            Option("chat", f"llama run {self._main.name}", label="Chat now"),
            Option("start", self._command("start"), no_key, "Start in the background"),
            Option("boot", self._command("service", "install"), no_manager, "Start at boot"),
            Option(
                "connect",
                "starts it, and prints the tool's settings",
                no_key and f"needs {variable} too",
                "Connect a tool",
            ),
            Option(_FINISH, label="Finish"),
        ]
        return [option for option in options if self._generates or option.value not in ("chat", "connect")]

    def _start(self) -> None:
        serving.start(serving.origin_of(self._names, self._flags))
        stop = "llama stop" if self._names[1:] else f"llama stop {self._main.name}"
        output.say(f"`llama ps` shows it, and `{stop}` stops it.", "dim")

    def _do(self, action: str) -> bool:
        """False to offer the choice again."""
        if action == "chat":
            chat.chat_with(self._main)
        elif action == "start":
            self._start()
        elif action == "boot":
            services.install(serving.origin_of(self._names, self._flags))
        elif action == "connect":
            if (tool := self._prompter.choose("Which tool?", _tools(), BACK)) == BACK:
                return False
            self._start()
            connecting.print_settings(tool, self._main.name)
        if self._names[1:] and action not in ("chat", _FINISH):
            output.say(f"At that address, {self._names[1]} makes the embeddings and {self._names[0]} answers.")
        return True

    def offer(self, first: str) -> None:
        """The set-up is done, so neither leaving nor a use that fails undoes it."""
        options = sorted(self._options(), key=lambda option: option.value != first)
        while True:
            output.say()
            try:
                action = self._prompter.choose("It is ready. What now?", options, _FINISH)
                if self._do(action):
                    return
            except InputEndedError:
                return
            except UserError as error:
                output.show_error(error)
