"""What a measure needs from an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from benchmarks.timing import Stream
from benchmarks.workload import Prompt
from benchmarks.workspace import Workspace

STREAMS = 8
FULL_CONTEXT = 4096
SHORT_CONTEXT = 1024


@dataclass(frozen=True)
class Setup:
    """What all engines have in common."""

    workspace: Workspace
    model: str
    folder: Path
    threads: int


class Engine(Protocol):
    def generate(self, prompts: Sequence[Prompt], tokens: int) -> list[Stream]:
        """Continues all prompts at once, greedily."""
