"""`llama` as a process: what it imports, and what it does with odd streams and its own bugs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from llama_wizard import __version__
from llama_wizard.distributions import store
from llama_wizard.wizard.cli import COMMANDS
from support.cli import PROGRAM, environment, llama, spawn
from support.terminal import Terminal

HEAVY = {"torch", "transformers", "httpx", "httpx2", "numpy", "fastapi"}


def imported(log):
    return set(re.findall(r"import time:.*\| +(\w+)", log))


def redirected(redirection, *arguments, code):
    return spawn(*arguments, program=("sh", "-c", f'exec "$@" {redirection}', "sh", *PROGRAM), code=code)


@pytest.mark.parametrize(("arguments", "code"), [(["--help"], 0), ([], 2)])
def test_help_and_the_first_question_import_nothing_heavy(arguments, code):
    modules = imported(spawn(*arguments, env=environment(PYTHONPROFILEIMPORTTIME=1), code=code).err)
    assert "typer" in modules and not modules & HEAVY


def test_nor_does_the_first_question_in_a_terminal():
    with Terminal(env=environment(PYTHONPROFILEIMPORTTIME=1)) as terminal:
        terminal.see(r"\? Purpose")
    assert "prompt_toolkit" in imported(terminal.raw) and not imported(terminal.raw) & HEAVY


def test_one_piped_answer_imports_no_terminal_library_builder_or_other_provider(tiny_llama):
    llama("run", tiny_llama, "Hi", "--max-tokens", 1)  # a first start shows progress, and may need more
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import llama_wizard.__main__"
    done = spawn("run", tiny_llama, "Hi", "--max-tokens", 1, "--threads", 1, program=(sys.executable, "-c", script))
    modules = {name.removeprefix("llama_wizard.") for name in done.out.split()}
    assert "wizard.chat.answers" in modules
    assert not modules & {"rich", "questionary", "prompt_toolkit", "markdown_it", "fastapi", "wizard.chat.commands"}
    assert not modules & {"distributions.build", "distributions.run", "providers.ray", "providers.vllm"}


def test_the_version_is_printed():
    assert llama("--version").out == llama("version").out == f"llama-wizard {__version__}\n"


@pytest.mark.parametrize(("arguments", "reason"), [(["setup"], "input ended"), (["validate", "-"], "is empty")])
def test_closed_input_is_empty_input(arguments, reason):
    assert reason in redirected("<&-", *arguments, code=2).err


def test_closed_stderr_leaves_stdout_clean():
    assert redirected("2>&-", "show", "absent", code=2).out == ""


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="This system has no /dev/full.")
def test_output_to_a_full_disk_is_a_failure():
    error = redirected(">/dev/full", "--version", code=1).err
    assert "No space left on device" in error and "Exception ignored" not in error


@pytest.mark.parametrize("command", ["--version", "models", "run"])
def test_a_reader_that_has_gone_ends_us_quietly(command, tiny_llama):
    arguments = [command, str(tiny_llama), "Hi"] if command == "run" else [command]
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        streams = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": subprocess.PIPE}
        done = subprocess.run([*PROGRAM, *arguments], **streams, text=True, env=environment(), timeout=120)
    assert done.returncode == 1
    assert not re.search("Error|Exception", done.stderr), done.stderr


def test_our_own_bug_is_reported_as_one(monkeypatch):
    monkeypatch.setattr(store, "names", lambda: 1 / 0)
    with pytest.raises(AssertionError, match=r"bug of its own: ZeroDivisionError.*\s+.*LLAMA_WIZARD_DEBUG=1"):
        llama("list", code=1)
    monkeypatch.setenv("LLAMA_WIZARD_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        llama("list")


def sections(*arguments):
    blocks = re.findall(r"^(\S.*):\n((?:  .*\n)+)", llama(*arguments).out, re.MULTILINE)
    return {title: re.findall(r"^  (\S+)", block, re.MULTILINE) for title, block in blocks}


def test_help_lists_each_command_once_under_its_purpose():
    listed = sections("help")
    assert listed == sections("--help") and listed["More"] == ["help", "version"]
    del listed["Options"]
    assert sorted(name for names in listed.values() for name in names) == sorted([*COMMANDS, "models", "service"])


@pytest.mark.parametrize("command", [["run"], ["service", "install"]])
def test_a_commands_help_keeps_other_providers_options_apart(command):
    listed = sections("help", *command)
    assert listed == sections(*command, "--help")
    assert "--quantization" in listed["Model"] and "--port" in listed["Server"]
    assert "--replicas" in listed["With --provider ray"] and "--nnodes" in listed["With --provider vllm"]


def test_help_on_a_mistyped_command_offers_the_right_one():
    assert "'serve'" in llama("help", "serv", code=2).err
