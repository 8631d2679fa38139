"""What the engines are asked."""

from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

QUESTIONS = (
    "Explain how a refrigerator keeps food cold.",
    "What should I think about before adopting a dog?",
    "Why did the Roman Empire fall? Answer in detail.",
    "How can I get better at public speaking?",
    "Describe how vaccines train the immune system.",
    "Write a short story about a lighthouse keeper.",
    "Compare renting a home with buying one.",
    "How do I plan a week of cheap, healthy dinners?",
)

EDIT = """Fix the spelling mistakes in this text. Reply with the whole corrected text and nothing else.

The village library opens at nine on weekdays and closes at six. Visitors may borow up to eight books \
at a time, and keep them for three weeks. The reading room on the first floor has twelve desks, each with \
a lamp and a socket. Children are welcome on Saturday mornings, when a volunteer reads stories in the \
garden if the wether allows. Lost cards can be replaced at the front desk for a small fee. Anyone who \
wants to give books should bring them to the side door, where they will be sorted and put on the shelfs."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str  # for Ollama, which takes no token ids


class Prompts:
    def __init__(self, folder: Path) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        self.prose = self._encode(files("llama_wizard.templates").joinpath("prose.txt").read_text("utf-8"))
        starts: dict[int, int] = {}
        for at, token in enumerate(self.prose):
            if self._decode([token]).startswith(" "):  # a word's start, so the text encodes back
                starts.setdefault(token, at)
        self._starts = cycle(starts.values())

    def passage(self, length: int) -> Prompt:
        """Prose that begins with a new token each time, so that no prefix cache holds any of it."""
        start = next(self._starts)
        tokens = list(islice(cycle(self.prose), start, start + length))
        return Prompt(tokens, self._decode(tokens))

    def chat(self, message: str) -> Prompt:
        text = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True
        )
        return Prompt(self._encode(text), text)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))
