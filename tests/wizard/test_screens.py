"""The wizard and the chat in a real terminal."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from support import fake_hub as hub_support
from support.cli import environment, llama, spawn
from support.models import SMOL
from support.terminal import CTRL_C, CTRL_D, DOWN, ENTER, ESCAPE, TAB, UP, Terminal, pasted

COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:[349]\d)(?:;\d+)*m")


def saved(name="demo"):
    return llama("show", name, "--json").json()["provider"]


def test_the_catalogue_is_searched_and_one_can_go_back(fake_hub, tiny_neox):
    spawn("pull", "acme/tiny", env=fake_hub.env)
    env = {**fake_hub.env, "NO_COLOR": "1"}
    with Terminal("setup", "demo", "--no-download", "--torch-seed", 7, env=env, columns=60) as terminal:
        terminal.answer("purpose")
        terminal.at("model", "recommended")
        terminal.see(r"Download  [\d.]+ .iB[\s\S]*\] recommended\n +size  context\n» \S+ .*recommended")
        terminal.press("\x15" + "lamma 405")
        terminal.see(r"» Llama-3.1-405B-Instruct +406B +128k  too big[\s\S]*too big, gated; chat, tools\n.*nearest")
        terminal.press("\x15" + "disk")
        terminal.see(r"» acme/tiny .* 512  on disk\n")
        terminal.press(ENTER)
        terminal.see(r"Memory +█[▓▒░]+ \d+ MiB of .* free[\s\S]*» fp8 +\d+ KiB +\d+ +0\.0099  near the")
        terminal.at("quantization", DOWN + ENTER)
        terminal.see(r"Up\s+to\s+512\s+will\s+fit")
        terminal.at("max_seq_len", ESCAPE)
        terminal.see(r"\(quantization\) \[int8\]")
        terminal.at("quantization", ESCAPE)
        terminal.see(r"\(model\) \[acme/tiny\]")
        terminal.answer("model", str(tiny_neox))
        for question in ("quantization", "max_seq_len", "max_batch_size", "environment"):
            terminal.answer(question)
        terminal.choose("save")
        assert terminal.finish() == 0
        assert not COLOUR.search(terminal.raw.replace("\x1b[39m", ""))
    before = saved()
    assert (before["model"], before["quantization"]["type"], before["torch_seed"]) == (str(tiny_neox), "int8", 7)

    assert "distributions/demo/distribution.yaml" in terminal.raw
    command = shlex.split(re.search(r"llama setup demo --model[^\x1b\r]*", terminal.raw)[0])
    llama("rm", "demo", "--yes")
    llama(*command[1:])
    assert saved() == before


def test_one_key_takes_an_alternative(smol_folder):
    flags = ("--model", SMOL, "--quantization", "fp8", "--torch-seed", "none", "--max-seq-len", "8k")
    with Terminal("setup", "demo", "--no-download", *flags, columns=60) as terminal:
        terminal.answer("purpose")
        terminal.see(r"Up\s+to\s+\d+\s+will\s+fit,\s+at\s+8192\s+tokens")
        terminal.answer("max_batch_size", "4096")
        terminal.see(r"[█▓▒]{16} [^░]* too\W+much")
        terminal.answer("environment")
        terminal.choose("save")
        terminal.see(r"does not\s+fit[\s\S]*force +save it as it is")
        number, size = re.search(r"(\d) +max_batch_size (\d+) \(", terminal.text).groups()
        terminal.press(number)
        terminal.see(rf"Now max_batch_size {size}\.[\s\S]*» Save")
        terminal.choose("save")
        assert terminal.finish() == 0
    assert saved()["max_batch_size"] == int(size) < 4096


def test_a_dumb_terminal_gets_the_same_facts_with_no_escape_codes(tiny_llama):
    with Terminal("setup", "demo", "--no-download", columns=60, term="dumb") as terminal:
        terminal.see("search +Search over documents")
        terminal.answer("purpose", "agent")
        terminal.answer("model", str(tiny_llama))
        terminal.answer("quantization", "int4")
        terminal.answer("max_seq_len", "<")
        terminal.see(r"\(quantization\) \[int4\]")
        for question in ("quantization", "max_seq_len", "max_batch_size"):
            terminal.answer(question)
        terminal.answer("environment", "here")
        terminal.answer("Save, or change an answer")
        assert terminal.finish() == 0
    assert (
        "\x1b" not in terminal.raw and "recommended" in terminal.raw and re.search(r"Memory +#[=.-]{15} ", terminal.raw)
    )
    assert "Step 6 of 6" in terminal.raw and saved()["quantization"]["type"] == "int4"


@pytest.mark.parametrize("arguments", [["models"], ["plan", "llama3.1:70b", "--hardware", "4xt4"], ["--help"]])
def test_reports_fit_in_sixty_columns(arguments):
    with Terminal(*arguments, columns=60, env=environment(NO_COLOR=1)) as terminal:
        terminal.finish()
    printed = re.sub(r"\x1b\[[\d;]*m", "", terminal.raw).splitlines()
    assert len(printed) > 15 and max(map(len, printed)) <= 60 and "…" not in terminal.raw


def test_a_gated_model_leads_through_logging_in(fake_hub, monkeypatch, home):
    serve = hub_support._Handler.do_GET

    def with_accounts(handler):
        is_known = handler.headers.get("Authorization") == "Bearer hf_right"
        fake_hub.gated = set() if is_known else {"acme/tiny"}
        if not handler.path.startswith("/api/whoami"):
            return serve(handler)
        account = {"name": "ada", "type": "user", "auth": {"accessToken": {"role": "read", "displayName": "laptop"}}}
        return handler._reply(200 if is_known else 401, json.dumps(account).encode())

    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(hub_support._Handler, method, with_accounts)
    with Terminal("setup", "demo", "--no-download", env=fake_hub.env) as terminal:
        terminal.answer("purpose")
        terminal.answer("model", "acme/tiny")
        for token, outcome in (("hf_wrong", r"Can't log in[\s\S]*» login"), ("hf_right", "no longer refuses")):
            terminal.see("Accept the licence at https://huggingface.co/acme/tiny")
            terminal.choose("login")
            terminal.see(r"\? token$")
            terminal.press(token + ENTER)
            terminal.see(outcome)
        terminal.see(r"Memory +█[\s\S]*\? Quantization")
    assert "hf_right" not in terminal.raw and "hf_wrong" not in terminal.raw
    assert not any(b"hf_right" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_a_chat_is_pasted_interrupted_saved_and_loaded(smol_folder, home):
    with Terminal("run", SMOL, "--temperature", 0, "--max-tokens", 600, columns=60) as terminal:
        terminal.say(pasted("/bye\nMy name is Zanzibar.\n"))
        terminal.see(r">>> /bye\n\.\.\. My name is Zanzibar.\n\.\.\.$")
        terminal.press("What is 2 + 2?" + ENTER)
        terminal.see(r"tokens in .* context [█░]{10} \d+/8192")
        terminal.say("Write a very long story. Begin: Once upon a time" + ENTER)
        terminal.see(r"Once upon a time\n.*\w")
        terminal.press(CTRL_C)
        terminal.see("Stopped")
        terminal.say("/sav" + TAB)
        terminal.see(">>> /save")
        terminal.press(" story" + ENTER)
        terminal.see("Saved 2 turns")
        terminal.say(CTRL_D)
        assert terminal.finish() == 0
    first, second = json.loads((home / "chats" / "story.json").read_text())["turns"]
    assert first["question"] == "/bye\nMy name is Zanzibar.\nWhat is 2 + 2?" and second["answer"]

    with Terminal("run", SMOL, columns=60) as terminal:
        terminal.say(UP)
        terminal.see(">>> /save story")
        terminal.press("\x15/load story" + ENTER)
        terminal.see(r"Zanzibar[\s\S]*Loaded 2 turns")
        terminal.say("/undo" + ENTER)
        terminal.see("Took back: Write a very long story")
        terminal.say("What is" + ESCAPE + ENTER + "my name?" + ENTER)
        terminal.see(r"\.\.\. my name\?\n[\s\S]*tokens in")
        terminal.say("/save story" + ENTER)
        terminal.see("Saved 2 turns")
        terminal.say("/bye" + ENTER)
        assert terminal.finish() == 0
    kept, added = json.loads((home / "chats" / "story.json").read_text())["turns"]
    assert (kept, added["question"]) == (first, "What is\nmy name?")


@pytest.mark.skipif(not shutil.which("bash"), reason="This system has no bash.")
@pytest.mark.slow
def test_bash_completes_commands_names_and_values(tiny_llama, tmp_path):
    llama("setup", "my-own", "--yes", "--no-download", stdin=f"{tiny_llama}\n\n\n\n\n")
    folder = Path(sys.executable).parent
    env = environment(HOME=tmp_path, PATH=f"{folder}:/usr/bin:/bin", PS1="$ ")
    with Terminal("--norc", program=("bash",), env=env) as terminal:
        terminal.press("llama --install-completion; source ~/.bashrc; echo ready$?" + ENTER)
        terminal.see(r"ready0\n\$")
        for typed, completed in (
            ("llama pl", "plan"),
            ("my-", "my-own"),
            ("--hardware h2", "h200"),
            ("--device cp", "cpu"),
        ):
            terminal.press(typed + TAB)
            terminal.see(f" {completed}$")
