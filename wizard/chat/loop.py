"""Reads messages and commands until the user leaves. Prompts go to stderr, and only answers to stdout."""

import re
from contextlib import AbstractContextManager, nullcontext

from llama_wizard.errors import UserError
from llama_wizard.generation import Sampling
from llama_wizard.wizard import output
from llama_wizard.wizard.chat.answers import opening
from llama_wizard.wizard.chat.commands import Session
from llama_wizard.wizard.chat.conversation import Conversation
from llama_wizard.wizard.chat.model import ChatModel
from llama_wizard.wizard.signals import Terminated


def is_unfinished(typed: str) -> bool:
    """Whether it opens triple quotes and has yet to close them. Code within may have pairs of its own."""
    return bool(re.match(r'\s*(/system\s+)?"""', typed)) and typed.count('"""') % 2 == 1


class _Lines:
    """For a terminal that can't move its cursor."""

    def read(self) -> str:
        output.messages.print(">>> ", end="")
        typed = input()
        while is_unfinished(typed):
            output.messages.print("... ", end="")
            typed += "\n" + input()
        return typed

    def waiting(self) -> AbstractContextManager[None]:
        return nullcontext()


def read_and_answer(model: ChatModel, sampling: Sampling, system: str | None, think: bool | None) -> None:
    from llama_wizard.wizard.chat.keyboard import Keyboard

    opening(model.info, system)
    session = Session(Conversation(model, sampling, system, think))
    reader = Keyboard(is_unfinished, lambda: session.keeps_history) if output.is_interactive() else _Lines()
    output.say("/help lists the commands. Ctrl-C stops an answer, and /bye or Ctrl-D leaves.", "dim")
    while not session.is_over:
        try:
            typed = reader.read()
        except Terminated:
            raise
        except KeyboardInterrupt:
            output.say("Use /bye or Ctrl-D to leave.", "dim")
            continue
        except UnicodeDecodeError:
            output.warn("That line is not valid text in this terminal's encoding, so it was not sent.")
            continue
        except EOFError:
            return
        try:
            with reader.waiting():
                session.handle(typed)
        except Terminated:
            raise
        except KeyboardInterrupt:
            output.say("Stopped.", "dim")
        except UserError as error:  # even if the model has gone, the chat can still be saved
            output.show_error(error)
