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
    cells: tuple[str, ...] = ()  # figures between the label and the note, under the list's headers
    key: str = ""  # the setting that a menu's line stands for, dimmed beside its label
    is_extra: bool = False  # listed only under "more", or when it is searched for

    @property
    def shown(self) -> tuple[str, str]:
        return self.label or self.value, self.unavailable or self.note


@dataclass(frozen=True)
class Suggestions:
    options: Sequence[Option] = ()
    is_answer: Callable[[str], bool] = bool  # whether typed text stands as it is, or is only a search
    headers: tuple[str, ...] = ()  # one for each of an option's cells
    footnote: str = ""

    def value_of(self, text: str) -> str:
        """An option may be typed by its label."""
        return next((option.value for option in self.options if option.label and option.label == text), text)


NO_SUGGESTIONS = Suggestions()


@dataclass(frozen=True)
class Frame:
    """What surrounds a question. On a terminal the two are erased together once it is answered."""

    label: str = ""  # the question in plain words
    key: str = ""  # its setting, dimmed beside the label
    # From the answer that Enter would give, and the columns and rows to spare, to the lines above the question.
    draw: Callable[[str, int, int], list[str]] = lambda answer, columns, rows: []
    can_go_back: bool = False


NO_FRAME = Frame()
