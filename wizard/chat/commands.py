"""The slash commands."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llama_wizard.distributions import store
from llama_wizard.errors import BadInputError
from llama_wizard.generation import Sampling
from llama_wizard.providers.coercion import keyword
from llama_wizard.providers.protocol import UNKNOWN_LENGTH
from llama_wizard.suggest import advise, nearest
from llama_wizard.units import counted, format_speed
from llama_wizard.wizard import completion, output
from llama_wizard.wizard.chat import saved
from llama_wizard.wizard.chat.answers import answer_writer, opening
from llama_wizard.wizard.chat.conversation import Conversation, Timing, Turn
from llama_wizard.wizard.chat.pictures import note_pictures
from llama_wizard.wizard.chat.settings import DEFAULT, SAMPLING, changed_settings, with_settings

_COMMAND = re.compile(r"/([A-Za-z]+|\?)(?:\s+(.*))?", re.DOTALL)
_ALIASES = {"?": "help", "exit": "bye", "quit": "bye", "models": "model"}
_SWITCHES = ("markdown", "history")
_THINKING: dict[str, bool | str | None] = {
    "on": True,
    "off": False,
    **{effort: effort for effort in ("low", "medium", "high")},
    DEFAULT: None,
}
_OLLAMA_NAMES = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_KEYS = (
    ('""" ... """', "A message of several lines. Alt-Enter also adds a line."),
    ("Up, Ctrl-R", "Recall or search earlier messages"),
    ("Tab", "Complete a command"),
    ("Ctrl-C", "Stop the answer, and keep the chat"),
)
_TURNS_SHOWN_ON_LOADING = 2


def unquoted(text: str) -> str:
    match = re.fullmatch(r'\s*"""\n?(.*?)\n?"""\s*', text, re.DOTALL)
    return match[1] if match else text


def _note(text: str) -> None:
    output.say(text, "dim")


def _table(rows: list[tuple[str, str]]) -> None:
    output.print_table([(f"  {label}", text) for label, text in rows], console=output.messages)


def _ready_models() -> list[str]:
    """The distributions and the models on disk that can chat."""
    from llama_wizard.providers.engines import task_of
    from llama_wizard.wizard.actions import offers

    found = offers.offered([], {}, lambda note: None)
    encoders = {name for name, each in found.items() if task_of(each.provider)}
    unsaved = {name: each.provider.model for name, each in found.items() if not store.exists(name)}
    return [unsaved.get(name, name) for name in (*store.names(), *unsaved) if name not in encoders]


def _answer_rows(timings: list[Timing]) -> list[tuple[str, str]]:
    last, usage = timings[-1], timings[-1].usage
    about = "" if last.is_exact else "about "
    cached = f", {usage.cached_tokens} from the cache" if last.is_exact and not last.was_stopped else ""
    rate = f", {format_speed(last.tokens_per_second)}" if last.tokens_per_second else ""
    ending = ", then stopped" if last.was_stopped else ""
    written = sum(timing.usage.completion_tokens for timing in timings)
    return [
        ("Last prompt", f"{about}{counted(usage.prompt_tokens, 'token')}{cached}"),
        ("First token", f"after {last.first_token_seconds:.2f} s"),
        ("Last answer", f"{about}{counted(usage.completion_tokens, 'token')}{rate}{ending}"),
        ("All answers", f"{counted(written, 'token')} in {sum(timing.seconds for timing in timings):.1f} s"),
    ]


class Session:
    """A conversation, with what only the commands need to remember."""

    def __init__(self, chat: Conversation) -> None:
        self.chat = chat
        self.keeps_history = True
        self.is_over = False
        # The files that hold an earlier state of this chat, which /save may replace without asking.
        self._own_files: set[object] = set()
        # The file that the latest line warned about. Only the very next line can confirm replacing it.
        self._warned_about: Path | None = None
        self._may_confirm: Path | None = None

    def handle(self, typed: str) -> None:
        self._may_confirm = self._warned_about
        self._warned_about = None
        match = _COMMAND.fullmatch(typed.strip())
        word, argument = (match[1].lower(), match[2] or "") if match else ("", "")
        name = _ALIASES.get(word, word)
        # Pasted lines are a message, whatever they start with.
        if not match or ("\n" in typed.strip() and name != "system"):
            if (message := unquoted(typed)).strip():
                note_pictures(message)
                self.chat.ask(message)
        elif name not in COMMANDS:
            guess = f"Did you mean /{near}? " if (near := nearest(name, COMMANDS)) else ""
            raise BadInputError(f"/{word} is not a command.", f'{guess}/help lists them. To send it, put it in """.')
        elif argument and not COMMANDS[name].argument:
            raise BadInputError(f"/{name} takes nothing after it.")
        else:
            COMMANDS[name].run(self, argument)

    def help(self, _: str) -> None:
        _table([*((f"/{name} {each.argument}".strip(), each.help) for name, each in COMMANDS.items()), *_KEYS])

    def system(self, text: str) -> None:
        if text:
            self.chat.system = None if text.lower() == "none" else unquoted(text)
        _note("There is no system prompt." if self.chat.system is None else f"System prompt: {self.chat.system}")

    def _settings(self) -> dict[str, str]:
        changed = changed_settings(self.chat.sampling)
        switches = zip(_SWITCHES, (self.chat.markdown, self.keeps_history), strict=True)
        return {
            **{name: json.dumps(changed[name]) if name in changed else DEFAULT for name in SAMPLING},
            **{name: "on" if is_on else "off" for name, is_on in switches},
        }

    def change(self, argument: str) -> None:
        written, value, *_ = (*re.split(r"\s*[=\s]\s*", re.sub(r"^parameter\s+", "", argument), maxsplit=1), "")
        name = _OLLAMA_NAMES.get(keyword(written), keyword(written))
        if not name:
            _table(list(self._settings().items()))
            return
        if name == "system":
            self.system(value)
            return
        if name in ("think", "nothink"):  # as in Ollama
            self.think("off" if name == "nothink" else value or "on")
            return
        if name not in self._settings():
            raise BadInputError(f"{written!r} is not a setting.", advise(name, self._settings()))
        if value and name in SAMPLING:
            self.chat.sampling = with_settings(self.chat.sampling, {name: value})
        elif value and keyword(value) not in ("on", "off"):
            raise BadInputError(f"{name} can't be {value!r}.", "Give on or off.")
        elif value and name == "markdown":
            self.chat.markdown = keyword(value) == "on"
        elif value:
            self.keeps_history = keyword(value) == "on"
        _note(f"{name} is {self._settings()[name]}.")

    def _thinking(self) -> str:
        if self.chat.model.info.thinks is False:
            return "off, since this model can't think before it answers"
        word = next(word for word, value in _THINKING.items() if value == self.chat.think)
        return "left to the model" if word == DEFAULT else word

    def think(self, value: str) -> None:
        if value and keyword(value) not in _THINKING:
            raise BadInputError(f"Thinking can't be {value!r}.", f"Give one of: {', '.join(_THINKING)}.")
        if value:
            self.chat.think = _THINKING[keyword(value)]
        _note(f"Thinking is {self._thinking()}.")

    def model(self, target: str) -> None:
        chat = self.chat
        if not target:
            _note(f"This is {chat.model.info.model}. `/model NAME` takes any other. These are on this machine:")
            _table([(name, "") for name in _ready_models() or ["none yet"]])
            return
        chat.switch_model(target)
        opening(chat.model.info, None)
        _note(f"Switched to {target}.{' The chat so far is kept.' if chat.turns else ''}")

    def clear(self, _: str) -> None:
        self.chat.start_from([])
        self._own_files.clear()  # those files hold another chat now
        _note("Cleared.")

    def _require_turn(self, verb: str) -> None:
        if not self.chat.turns:
            raise BadInputError(f"There is nothing to {verb}.", "Send a message first.")

    def undo(self, _: str) -> None:
        self._require_turn("undo")
        question = " ".join(self.chat.undo().question.split())
        _note(f"Took back: {question[:40]}{'...' if len(question) > 40 else ''}")

    def retry(self, _: str) -> None:
        self._require_turn("retry")
        self.chat.retry()

    def save(self, name: str) -> None:
        if not name:
            raise BadInputError("/save needs a name or a path.", "Try `/save ideas`.")
        path, chat = saved.path_of(name), self.chat
        existing = saved.identity(path)
        if existing and existing not in self._own_files and path != self._may_confirm:
            self._warned_about = path
            output.warn(f"{path} exists. Repeat the command to replace it.")
            return
        settings = changed_settings(chat.sampling)
        saved.save(saved.SavedChat(saved.VERSION, chat.model.info.model, chat.system, settings, chat.turns), path)
        self._own_files.add(saved.identity(path))
        _note(f"Saved {counted(len(chat.turns), 'turn')} to {path}")

    def load(self, name: str) -> None:
        if not name:
            _note(f"Saved chats: {', '.join(saved.names()) or 'none'}.")
            return
        found, chat = saved.load(name), self.chat
        chat.sampling = with_settings(Sampling(), found.settings)
        chat.system = found.system
        chat.start_from(found.turns)
        self._own_files = {saved.identity(saved.path_of(name))}
        for turn in found.turns[-_TURNS_SHOWN_ON_LOADING:]:
            self._replay(turn)
        other = f" {found.model} wrote the answers." if found.model != chat.model.info.model else ""
        _note(f"Loaded {counted(len(found.turns), 'turn')}.{other}")

    def _replay(self, turn: Turn) -> None:
        output.say(turn.question, "dim", label=">>> ", label_style="dim")
        with answer_writer(self.chat.markdown and self.chat.model.info.has_chat_template) as write:
            write(turn.answer)

    def stats(self, _: str) -> None:
        chat = self.chat
        unseen = f", of which the model no longer sees {chat.dropped}" if chat.dropped else ""
        is_counted = all(turn.tokens for turn in chat.turns[chat.dropped :])
        context = f"{chat.context_meter()} tokens" if is_counted else "counted with the next answer"
        rows = [("Context", context), ("Turns", f"{len(chat.turns)}{unseen}")]
        _table(rows + (_answer_rows(chat.timings) if chat.timings else []))

    def show(self, _: str) -> None:
        info, changed = self.chat.model.info, changed_settings(self.chat.sampling)
        settings = ", ".join(f"{name} {self._settings()[name]}" for name in changed)
        _table(
            [
                ("Model", info.model),
                ("Engine", info.summary),
                ("Context", "not known" if info.max_seq_len == UNKNOWN_LENGTH else f"{info.max_seq_len} tokens"),
                ("Template", "the model's own" if info.has_chat_template else "none: it continues your text"),
                ("System", "none" if self.chat.system is None else self.chat.system),
                ("Thinking", self._thinking()),
                ("Sampling", settings or "the model's defaults"),
            ]
        )

    def bye(self, _: str) -> None:
        self.is_over = True


@dataclass(frozen=True)
class Command:
    run: Callable[[Session, str], None]
    help: str
    argument: str = ""


COMMANDS = {
    "system": Command(Session.system, "Show or set the system prompt; none removes it", "TEXT"),
    "set": Command(Session.change, "Show or change a setting, such as temperature", "NAME VALUE"),
    "model": Command(Session.model, "Go on with another model, or list them", "NAME"),
    "think": Command(Session.think, "Turn the model's thinking on or off", "on|off"),
    "clear": Command(Session.clear, "Start afresh"),
    "undo": Command(Session.undo, "Take back the last message and its answer"),
    "retry": Command(Session.retry, "Answer the last message again"),
    "save": Command(Session.save, "Save the chat by name, or to a path", "NAME"),
    "load": Command(Session.load, "Go on with a saved chat, or list them", "NAME"),
    "stats": Command(Session.stats, "Context use and speed"),
    "show": Command(Session.show, "The model, device and settings"),
    "help": Command(Session.help, "This list"),
    "bye": Command(Session.bye, "Leave, as Ctrl-D does"),
}


def completions(typed: str) -> dict[str, str]:
    """What could stand in place of the last word, each with its note."""
    *before, word = typed.split(" ")
    offered: dict[str, str] = {}
    if not before and word.startswith("/"):
        offered = {f"/{name}": command.help for name, command in COMMANDS.items()}
    elif before == ["/set"]:
        offered = dict.fromkeys((*SAMPLING, *_SWITCHES), "")
    elif len(before) == 2 and before[0] == "/set":
        offered = dict.fromkeys(("on", "off") if before[1] in _SWITCHES else (DEFAULT,), "")
    elif before == ["/think"]:
        offered = dict.fromkeys(_THINKING, "")
    elif before == ["/model"]:
        offered = dict.fromkeys(completion.targets(word), "")
    elif before in (["/load"], ["/save"]):
        offered = dict.fromkeys(saved.names(), "")
    return {value: note for value, note in offered.items() if value.startswith(word) and value != word}
