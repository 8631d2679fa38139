"""The answers of a set-up that has not finished, kept after each one so that none is lost."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from llama_wizard.errors import UserError
from llama_wizard.files import home, write_text
from llama_wizard.wizard.setup.purposes import PURPOSES

VERSION = 1


def _folder() -> Path:
    return home() / "unfinished"


@dataclass
class Unfinished:
    """A set-up to resume. `subject` is the name that the wizard was started with, or empty."""

    subject: str
    answers: dict[str, object] = field(default_factory=dict)
    asked: list[str] = field(default_factory=list)
    replaces: str | None = None  # the distribution that may be saved over without asking
    version: int = VERSION
    purpose: str | None = None
    embeddings: str | None = None  # the model that is set up beside it, for a search

    @property
    def path(self) -> Path:
        return _folder() / f"{self.subject or '_'}.json"

    def save(self) -> None:
        write_text(self.path, json.dumps(asdict(self)))

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)


def may_have_unfinished() -> bool:
    """Quick, since it reads none of them."""
    return any(_folder().glob("*.json"))


def find_unfinished(subject: str) -> Unfinished | None:
    """The set-up of that name or, for no name, the latest. One that no longer validates is passed over."""
    from llama_wizard.distributions.file.answers import from_answers

    for path in sorted(_folder().glob("*.json"), key=lambda path: -path.stat().st_mtime_ns):
        try:
            found = Unfinished(**json.loads(path.read_bytes()))
            name = from_answers(found.answers).name
        except (OSError, ValueError, TypeError, UserError):
            continue
        if (
            found.version == VERSION
            and found.purpose in (None, *PURPOSES)
            and found.path == path
            and subject in ("", found.subject, name)
        ):
            return found
    return None


def discard_unfinished(name: str) -> None:
    while found := find_unfinished(name):
        found.discard()
