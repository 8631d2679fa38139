"""The workers' side of the pipe."""

import json
import os
import sys
from collections.abc import Callable
from typing import Protocol


class Host(Protocol):
    def generate(self, prompts: list[list[int]], tokens: int) -> list[float]:
        """Seconds from the start to each step's tokens. The prompts have one length."""

    def save_logits(self, tokens: list[int], file: str) -> None: ...


def answer_requests(load: Callable[[], Host]) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)  # whatever a library prints belongs in the log
        host = load()
        print("null", file=answers)
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(host, method)(*arguments)), file=answers)
