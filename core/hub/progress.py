"""How long tasks report their progress."""

from collections.abc import Callable

# Called with a task's name, the amount done and the total, if that is known.
Progress = Callable[[str, int, int | None], None]


def ignore_progress(task: str, done: int, total: int | None) -> None:
    pass
