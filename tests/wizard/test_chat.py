"""The conversation's history, against a provider that counts a word as a token."""

import io
import sys

import pytest

from llama_wizard.errors import ContextLengthError
from llama_wizard.generation import Chunk, Sampling, Usage
from llama_wizard.providers.protocol import ProviderInfo
from llama_wizard.wizard.chat import converse
from support.cli import lines


class Parrot:
    info = ProviderInfo("parrot", "", max_seq_len=20, has_chat_template=True)

    def __init__(self):
        self.prompts = []

    def submit(self, request, sink):
        words = [message.content for message in request.prompt]
        length = len(" ".join(words).split())
        if length >= self.info.max_seq_len:
            raise ContextLengthError(f"The prompt has {length} tokens.")
        self.prompts.append(words)
        answer = words[-1].upper().split()[: self.info.max_seq_len - length]
        reason = "length" if length + len(answer) == self.info.max_seq_len else "stop"
        sink(Chunk(" ".join(answer), (), reason, Usage(length, len(answer))))
        return lambda: None


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(*typed, system=None):
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines(*typed)))
        converse(parrot := Parrot(), Sampling(), system)
        return parrot.prompts, capsys.readouterr()

    return run


def test_turns_build_up_until_cleared(chat):
    prompts, printed = chat("a", "", "b", "/help", "/clear", "/etc/hosts", "/bye", "never", system="s")
    assert prompts == [["s", "a"], ["s", "a", "A", "b"], ["s", "/etc/hosts"]]
    assert printed.out == "A\nB\n/ETC/HOSTS\n"
    assert "1 token in" in printed.err


def test_old_turns_go_before_an_answer_would_be_cut(chat):
    prompts, printed = chat("a a a a", "b b b b", "c c", system="s")
    assert prompts[-1] == ["s", "b b b b", "B B B B", "c c"]
    assert "no longer sees 1 early turn" in printed.err and "cut off" not in printed.err


def test_a_long_question_pushes_out_history_and_a_cut_answer_is_flagged(chat):
    prompts, printed = chat("a a a", "b " * 15)
    assert prompts[-1] == ["b " * 15]
    assert "no longer sees 1 early turn" in printed.err and "cut off at max_seq_len (20 tokens)" in printed.err


def test_a_question_that_can_never_fit_costs_no_history(chat):
    prompts, printed = chat("a", "b " * 30, "c")
    assert prompts[-1] == ["a", "A", "c"]
    assert "The prompt has 30 tokens" in printed.err
