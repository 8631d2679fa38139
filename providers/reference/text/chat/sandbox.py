"""Runs a chat template, which is a stranger's code, in a sandbox and within limits of time and size."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from llama_wizard.errors import OptionError

MOST_SECONDS = 5  # of processor time for one chat. Some templates take time quadratic in its number of messages.
MOST_CHARACTERS = 2**25
_STEPS_BETWEEN_CHECKS = 1024


class RefusalError(Exception):
    """The template raised an error. Another arrangement of the chat may suit it."""


@dataclass
class _Budget:
    deadline: float
    steps: int = 0


_budget: ContextVar[_Budget | None] = ContextVar("template_budget", default=None)


@contextmanager
def time_limit() -> Iterator[None]:
    """All rendering inside it shares one allowance of time."""
    token = _budget.set(_budget.get() or _Budget(time.thread_time() + MOST_SECONDS))
    try:
        yield
    finally:
        _budget.reset(token)


def check_time() -> None:
    if (budget := _budget.get()) and time.thread_time() > budget.deadline:
        problem = f"The model's chat template takes over {MOST_SECONDS} seconds on this chat."
        raise OptionError("messages", problem, "Send fewer messages or tools.")


def _count_step() -> None:
    budget = _budget.get()  # None while Jinja folds constants
    if budget:
        budget.steps += 1
        if budget.steps % _STEPS_BETWEEN_CHECKS == 0:
            check_time()


def _join(pieces: Iterable[str]) -> str:
    kept = []
    length = 0
    for piece in pieces:
        _count_step()
        kept.append(piece)
        length += len(piece)
        if length > MOST_CHARACTERS:
            problem = f"The model's chat template makes over {MOST_CHARACTERS:,} characters of this chat."
            raise OptionError("messages", problem, "Send fewer messages or tools.")
    return "".join(kept)


def _to_json(value: object, **options: Any) -> str:
    """Unlike Jinja's own filter, this escapes no HTML and keeps the order of keys."""
    encoder = json.JSONEncoder(**{"ensure_ascii": False, **options})
    # Indenting can make a deeply nested value hundreds of times longer.
    return _join(encoder.iterencode(value)) if options.get("indent") else encoder.encode(value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """Templates mark the assistant's part with {% generation %}, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(ImmutableSandboxedEnvironment):
    """Has the settings and helpers of transformers, which a template's author tested with."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag])
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda form: datetime.now().strftime(form)

    def getattr(self, obj: Any, attribute: str) -> Any:
        _count_step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_step()
        return super().getitem(obj, argument)


class Assignable(dict[str, Any], Namespace):
    """A dictionary on which {% set message.content = ... %} works, as templates written for llama.cpp expect."""


class Sandbox:
    """One compiled template."""

    def __init__(self, source: str) -> None:
        environment = _Environment()
        try:
            tree = environment.parse(source)
            self.variables = frozenset(name.name for name in tree.find_all(jinja2.nodes.Name))
            self._template = environment.from_string(tree)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            problem = f"The model's chat template is not valid Jinja: {str(error).rstrip('.')}."
            raise OptionError("messages", problem, "Correct it, or choose another copy of the model.") from error

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            with time_limit():
                return _join(self._template.generate(variables))
        except OptionError:
            raise
        except Exception as error:  # a template can raise whatever its expressions do
            raise RefusalError(str(error)) from error
