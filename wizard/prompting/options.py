"""What a question offers, whichever way it is asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

BACK = "<"  # the answer that goes back to the previous question


@dataclass(frozen=True)
class Option:
    value: str
    note: str = ""
    unavailable: str | None = None  # the reason
    label: str = ""  # shown in place of the value
    detail: str = ""  # shown only while it is pointed at

    @property
    def shown(self) -> tuple[str, str]:
        return self.label or self.value, self.unavailable or self.note


@dataclass(frozen=True)
class Suggestions:
    options: Sequence[Option] = ()
    is_answer: Callable[[str], bool] = bool  # whether typed text stands as it is, or is only a search


NO_SUGGESTIONS = Suggestions()
