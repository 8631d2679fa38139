"""The conversation and its commands, against a provider that counts a word as a token."""

import io
import json
import os
import random
import sys

import pytest

from llama_wizard.errors import ContextLengthError, UserError
from llama_wizard.generation import Chunk, Sampling, Usage
from llama_wizard.providers.protocol import ProviderInfo
from llama_wizard.wizard.chat import converse
from llama_wizard.wizard.chat.commands import COMMANDS, completions
from support.cli import lines


class Parrot:
    info = ProviderInfo("parrot", "Running on a perch (kernel beak).", max_seq_len=20, has_chat_template=True)

    def __init__(self):
        self.prompts, self.samplings = [], []
        self.words_read = 0

    def submit(self, request, sink):
        words = [message.content for message in request.prompt]
        length = len(" ".join(words).split())
        self.words_read += length
        if length >= self.info.max_seq_len:
            raise ContextLengthError(f"The prompt has {length} tokens.")
        self.prompts.append(words)
        self.samplings.append(request.sampling)
        answer = words[-1].upper().split()[: self.info.max_seq_len - length]
        reason = "length" if length + len(answer) == self.info.max_seq_len else "stop"
        if answer == ["CRASH"]:
            sink(UserError("The engine stopped."))
        if answer == ["PONDER"]:
            sink(Chunk("", reasoning="hmm\x1b[2J"))
        sink(Chunk(" ".join(answer), (), reason, Usage(length, len(answer))))
        return lambda: None


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(*typed, system=None):
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines(*typed)))
        converse(parrot := Parrot(), Sampling(), system)
        parrot.out, parrot.err = capsys.readouterr()
        return parrot

    return run


def test_turns_build_up_until_cleared(chat):
    seen = chat("a", "", "b", "/help", "/clear", "/etc/hosts", "/bye", "never", system="s")
    assert seen.prompts == [["s", "a"], ["s", "a", "A", "b"], ["s", "/etc/hosts"]]
    assert seen.out == "A\nB\n/ETC/HOSTS\n"
    assert "1 token in" in seen.err and "context [##........] 5/20" in seen.err
    assert all(f"/{name}" in seen.err for name in COMMANDS)


def test_old_turns_go_before_an_answer_would_be_cut_and_are_still_saved(chat, tmp_path):
    seen = chat("a a a a", "b b b b", "c c", f"/save {tmp_path}/all.json", system="s")
    assert seen.prompts[-1] == ["s", "b b b b", "B B B B", "c c"]
    assert seen.err.index("nearly full") < seen.err.index("no longer sees 1 early turn") and "cut off" not in seen.err
    assert len(json.loads((tmp_path / "all.json").read_text())["turns"]) == 3


def test_the_notice_comes_before_the_answer_that_lacks_the_turn(monkeypatch):
    screen = io.StringIO()
    for stream, replacement in (
        ("stdin", io.StringIO(lines("a a a", "b " * 15))),
        ("stdout", screen),
        ("stderr", screen),
    ):
        monkeypatch.setattr(sys, stream, replacement)
    converse(Parrot(), Sampling(), None)
    text = screen.getvalue()
    assert text.index("no longer sees 1 early turn") < text.index("B B") < text.index("cut off at max_seq_len (20")


def test_a_question_that_can_never_fit_or_that_fails_costs_no_history(chat):
    seen = chat("a", "b " * 30, "crash", "c")
    assert seen.prompts[-1] == ["a", "A", "c"]
    assert "The prompt has 30 tokens" in seen.err and "The engine stopped" in seen.err


@pytest.mark.parametrize("switch", ["/clear", "/load other"])
def test_another_chat_does_not_replace_a_saved_one_unasked(chat, tmp_path, switch):
    file = tmp_path / "kept.json"
    seen = chat("/save other", "a", f"/save {file}", switch, "b", f"/save {file}")
    assert "Repeat the command" in seen.err and json.loads(file.read_text())["turns"][0]["question"] == "a"


def test_undo_and_retry(chat):
    seen = chat("/undo", "/retry", "a", "b", "/retry", "/undo", "c")
    assert seen.prompts == [["a"], ["a", "A", "b"], ["a", "A", "b"], ["a", "A", "c"]]
    assert "nothing to undo" in seen.err and "nothing to retry" in seen.err


def test_undo_brings_back_a_turn_that_fits_again(chat):
    assert chat("a a a a", "b b b b", "c c", "/undo", "/undo", "d").prompts[-1] == ["a a a a", "A A A A", "d"]


def test_the_system_prompt_changes_mid_chat(chat):
    seen = chat("a", '/system """one', 'two"""', "b", "/system none", "c")
    assert seen.prompts[1:] == [["one\ntwo", "a", "A", "b"], ["a", "A", "b", "B", "c"]]


def test_triple_quotes_hold_lines_commands_and_docstrings(chat):
    seen = chat('"""', "/bye", 'f("""x""")', '"""', '"""/clear"""')
    assert [prompt[-1] for prompt in seen.prompts] == ['/bye\nf("""x""")', "/clear"]


def test_settings_are_typed_and_reset(chat):
    changes = ("temperature 0", "parameter top-k=5", "num_predict 1k", 'stop "\\n"', "seed 0")
    seen = chat(*(f"/set {change}" for change in changes), "a", "/set temperature default", "b", "/show", "/stats")
    assert seen.samplings[0] == Sampling(temperature=0, top_k=5, max_tokens=1024, stop=("\n",), seed=0)
    assert seen.samplings[1].temperature is None
    for fact in ("top_k 5", "kernel beak", "4/20 tokens", "3 tokens, 0 from the cache"):
        assert fact in seen.err


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("/set temprature 1", "Did you mean 'temperature'?"),
        ("/set temperature hot", "'hot' is not a number"),
        ("/set temperature nan", "It must be 0 or more"),
        ("/set max_tokens 0", "Give at least 1"),
        ('/set stop "open', "stop: Unterminated string"),
        ("/set markdown maybe", "Give on or off"),
        ("/retyr", "Did you mean /retry?"),
        ("/clear all", "takes nothing after it"),
        ("/save", "needs a name"),
        ("/save two words", "can't name a chat"),
        ("/save /dev/null/chat.json", "Can't write"),
        ("/save ~nosuchuser/chat.json", "no user called 'nosuchuser'"),
        ("/save 'open.json", "don't enclose one path"),
        ("/save new/", "can't be the name of a file"),
        ("/load absent", "There is no chat 'absent'"),
    ],
)
def test_a_bad_command_is_explained_and_changes_nothing(chat, typed, reason):
    seen = chat("a", typed, "b")
    assert reason in seen.err
    assert (seen.prompts[-1], seen.samplings[-1]) == (["a", "A", "b"], Sampling())


def test_a_saved_chat_goes_on_with_its_settings_and_is_private(chat, home):
    chat("/set temperature 0", "é \U0001f999", "/save first", system="s")
    seen = chat("/load", "/load first", "b")
    assert "Saved chats: first." in seen.err
    assert (seen.prompts, seen.samplings) == ([["s", "é \U0001f999", "É \U0001f999", "b"]], [Sampling(temperature=0)])
    assert (home / "chats" / "first.json").stat().st_mode & 0o077 == 0


def test_a_file_is_replaced_only_when_asked_twice(chat, tmp_path):
    (file := tmp_path / "notes.json").write_text("mine")
    assert "Repeat the command" in chat("a", f"/save {file}").err and file.read_text() == "mine"
    chat("a", f"/save {file}", f"/save {file}")
    assert json.loads(file.read_text())["turns"][0]["answer"] == "A"


@pytest.mark.parametrize("between", ["b", "/save other", "/stats"])
def test_only_the_very_next_line_confirms_replacing(chat, tmp_path, between):
    (file := tmp_path / "notes.json").write_text("mine")
    assert chat("a", f"/save {file}", between, f"/save {file}").err.count("Repeat the command") == 2
    assert file.read_text() == "mine"


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ('"{}/my chat.json"', "my chat.json"),
        ("'{}/my chat '", "my chat "),
        ("\u201c{}/my chat.json\u201d", "my chat.json"),
        ("'{}/it'\\''s.json'", "it's.json"),
        ("{}/my\\ chats/a\\(1\\).json", "my chats/a(1).json"),
        *(("{}/" + name, name) for name in ("it's 'x'.json", "a\\b.json", "私\u3000の\u200c\t[b]$x.json", "n" * 255)),
    ],
)
def test_a_path_means_what_was_typed(chat, tmp_path, monkeypatch, typed, name):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    chat("a", f"/save {typed.format(folder)}")
    assert [path for path in folder.rglob("*") if path.is_file()] == [folder / name]
    assert chat(f"/load {typed.format(folder)}", "b").prompts == [["a", "A", "b"]]


def test_saving_follows_a_link_and_spares_a_fifo(chat, tmp_path):
    real, link, pipe = tmp_path / "real.json", tmp_path / "link.json", tmp_path / "pipe"
    link.symlink_to(real)
    os.mkfifo(pipe)
    seen = chat("a", f"/save {real}", f"/load {link}", "b", f"/save {link}", *[f"/save {pipe}"] * 2, f"/load {pipe}")
    assert link.is_symlink() and len(json.loads(real.read_text())["turns"]) == 2
    assert pipe.is_fifo() and "not a regular file" in seen.err and "Repeat" not in seen.err


def test_a_long_chat_without_counts_is_read_a_few_times_and_keeps_its_latest_turns(chat, tmp_path):
    turns = [{"question": f"q{number}", "answer": "r"} for number in range(2000)]
    (file := tmp_path / "long.json").write_text(json.dumps({**VERSION_1, "turns": turns}))
    seen = chat(f"/load {file}", "a", "b")
    assert seen.words_read < 5 * 2 * len(turns)
    assert all(len(prompt) >= 13 and "q1999" in prompt for prompt in seen.prompts)


VERSION_1 = {
    "version": 1,
    "model": "other",
    "system": None,
    "settings": {"stop": ["x"]},
    "turns": [{"question": "q", "answer": "r", "tokens": 2}],
}


@pytest.mark.parametrize(
    ("content", "reason", "history"),
    [
        (json.dumps(VERSION_1), "other wrote the answers", ["q", "r"]),
        (json.dumps(VERSION_1).encode("utf-16"), "Loaded 1 turn", ["q", "r"]),
        (json.dumps({**VERSION_1, "version": "1"}), "Loaded 1 turn", ["q", "r"]),
        (json.dumps({**VERSION_1, "version": 2}), "needs a newer llama-wizard", ["a", "A"]),
        (json.dumps({**VERSION_1, "turns": [{"question": 1}]}), "turns.0.question", ["a", "A"]),
        (json.dumps({**VERSION_1, "settings": {"top_p": 7}}), "from 0 to 1", ["a", "A"]),
        ("[]", "is not a saved chat", ["a", "A"]),
        ('{"version": 1, "mo', "not valid JSON", ["a", "A"]),
    ],
    ids=range(8),
)
def test_loading_takes_a_whole_chat_or_nothing(chat, tmp_path, content, reason, history):
    (file := tmp_path / "chat.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    seen = chat("a", f"/load {file}", "b")
    assert reason in seen.err and seen.prompts[-1] == [*history, "b"]


def test_thinking_is_shown_as_text_and_kept_out_of_the_answer(chat):
    seen = chat("ponder", "b")
    assert r"hmm\x1b[2J" in seen.err and seen.out == "PONDER\nB\n"
    assert seen.prompts[-1] == ["ponder", "PONDER", "b"]


def test_commands_settings_and_saved_chats_complete(chat):
    chat("/save plans")
    for typed, offered in {
        "/s": ["/system", "/set", "/save", "/stats", "/show"],
        "/set top": ["top_p", "top_k"],
        "/set markdown ": ["on", "off"],
        "/load p": ["plans"],
        "hello /s": [],
    }.items():
        assert list(completions(typed)) == offered


def test_no_command_line_ends_the_chat_by_accident(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(8)
    words = [
        "temperature",
        "stop",
        "seed",
        "=",
        '["',
        "1e999",
        "-1",
        "9" * 400,
        "\0",
        "none",
        "x.json",
        "é",
        "[1]",
        "system",
    ]
    commands = [f"/{name}" for name in COMMANDS if name != "bye"] + ["/set"] * 8
    typed = [" ".join([rng.choice(commands), *rng.choices(words, k=rng.randrange(4))]) for _ in range(400)]
    assert chat(*typed, "/clear", "/system none", "last").prompts[-1] == ["last"]


def test_a_stopped_answer_from_a_server_is_counted_roughly(chat, monkeypatch):
    def three_words_then_ctrl_c(provider, request):
        yield from (Chunk(word) for word in ("one ", "two ", "three"))
        raise KeyboardInterrupt

    monkeypatch.setattr("llama_wizard.wizard.chat.conversation.generate", three_words_then_ctrl_c)
    shown = chat("count", "/stats").err
    assert "about 3 tokens" in shown and "then stopped" in shown and "] 0/20" not in shown


@pytest.mark.parametrize(
    ("typed", "noted"),
    [
        ("What is in cat.png?", "cat.png"),
        ("/photos/DOG.JPG", "/photos/DOG.JPG"),
        ("What's in '~/my photos/a.webp' ", "~/my photos/a.webp"),
        (r"See ./shot\ \(2\).png.", "./shot (2).png"),
        ("How do I turn a.png into a.jpg?", None),
        ("Read ./png.txt", None),
    ],
)
def test_a_pictures_path_gets_a_note_and_is_still_sent(chat, tmp_path, monkeypatch, typed, noted):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cat.png").touch()
    seen = chat(typed)
    assert seen.prompts == [[typed]]
    assert f"only the name {noted}," in seen.err if noted else "picture" not in seen.err
