"""Bare `llama`, and the states and ports that it shares with `llama list`."""

import re

import pytest

from llama_wizard.distributions import store
from llama_wizard.distributions.targets import resolve_target
from llama_wizard.wizard.actions import serving
from support.cli import lines, llama
from support.processes import free_port
from support.terminal import CTRL_D, ENTER, Terminal


@pytest.fixture
def save(tiny_llama):
    def run(name, **answers):
        store.save(resolve_target(str(tiny_llama), {"name": name, "threads": 1, **answers}))

    yield run
    for name in store.names_with_server_records():
        serving.stop(name)


def listed():
    return {row[0]: tuple(row[-2:]) for row in (re.split("  +", line) for line in llama("list").out.splitlines()[1:])}


@pytest.mark.slow
def test_the_menu_starts_chats_and_stops(save):
    port = free_port()
    save("demo", port=port)
    save("other", port=port)
    llama("run", "demo", "Hi", "--max-tokens", 1)  # so that no process below needs torch
    with Terminal(columns=60) as terminal:
        terminal.see(rf"» demo +stopped, port {port}, tiny-llama auto\n +other +stopped.*\n +new .*\n +quit")
        terminal.choose("demo")
        terminal.see("» chat")
        terminal.choose("start")
        terminal.see(rf"» demo +ready, port {port}")
        assert listed() == {"demo": (str(port), "ready"), "other": (str(port), "stopped")}

        terminal.choose("other")
        terminal.see("» chat")
        terminal.choose("start")
        terminal.see(r"`llama stop demo` stops the server that has it[\s\S]*» demo")
        terminal.choose("demo")
        terminal.see("» chat")
        terminal.choose("stop")
        terminal.see(r"Stopped demo\.[\s\S]*» demo +stopped")

        terminal.press(ENTER)
        terminal.see("» chat")
        terminal.press(ENTER)
        terminal.say("/set max_tokens 3" + ENTER)
        terminal.see("max_tokens is 3")
        terminal.say("Hi" + ENTER)
        terminal.see(r"tokens? in .* context")
        terminal.say(CTRL_D)
        assert terminal.finish() == 0


def test_piped_answers_meet_the_wizard_whatever_is_saved(save, tiny_neox):
    save("demo")
    llama(stdin=lines(tiny_neox, "fp8", "", "", "", "save"))
    assert store.names() == ["demo", "tiny-neox"]


def test_a_shared_port_gets_a_warning_whose_advice_ends_it(save, tmp_path, tiny_llama):
    save("a")
    save("b", port=8322)
    save("elsewhere", host="127.0.0.2")
    save("free-1", port=0)
    save("free-2", port=0)
    assert llama("list").err == "" and listed()["free-1"] == ("any", "stopped")

    installed = llama("install", "a", "--name", "c", "--no-download").err
    assert "a and c have the same port, 8321" in installed and "`llama configure c --port 8323 --yes`" in installed
    assert llama("list").err.count("a and c have the same port") == 1
    save("c", port=8323)
    save("open", port=8322, host="0.0.0.0", api_key="${env.KEY}")
    assert re.findall(r"Warning: (.*) have the same port", llama("list").err) == ["b and open"]


@pytest.mark.slow
def test_the_server_of_several_lends_its_port(save):
    port = free_port()
    for name in ("a", "b", "c"):
        save(name)
    llama("start", "a", "b", "--port", port)
    llama("run", "a", "Hi", "--max-tokens", 1)
    assert listed() == {"a": (str(port), "ready"), "b": (str(port), "on demand"), "c": ("8321", "stopped")}
    assert llama("list").err == ""
