"""From the first question to a working answer, in a real terminal."""

import json
import re
import sys
import tomllib
from urllib.request import Request, urlopen

import pytest

from llama_wizard.distributions import store
from llama_wizard.wizard.actions import serving
from support.cli import FRANCE, environment, llama
from support.distributions import chat
from support.models import SMOL
from support.processes import HANG_SECONDS, free_port
from support.terminal import CTRL_D, DOWN, ENTER, ESCAPE, Terminal

# `llama`, with a catalogue in which every purpose's default is the test model.
SMALL_CATALOGUE = f"""
import dataclasses, llama_wizard.model_names as names
entries = (dataclasses.replace(names.catalogue_entry({SMOL!r}), for_agents=True),)
names.catalogue = lambda: entries
import llama_wizard.__main__
"""
QUESTIONS = ("model", "quantization", "max_seq_len", "max_batch_size")


@pytest.fixture(scope="module")
def weight_cache(tmp_path_factory, smol_folder):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture
def port(home, weight_cache):
    """For a wizard whose model is quantized only once, and whose servers end with the test."""
    home.mkdir()
    (home / "weights").symlink_to(weight_cache)
    yield free_port()
    for name in store.names_with_server_records():
        serving.stop(name)


def wizard(port, **variables):
    return Terminal(
        "setup", "--port", port, program=(sys.executable, "-c", SMALL_CATALOGUE), env=environment(**variables)
    )


def enter_at_every_step(terminal, place_in_list, *extra_steps):
    terminal.at("purpose", DOWN * place_in_list + ENTER)
    for question in (*QUESTIONS, *extra_steps, "environment"):
        terminal.at(question, ENTER)
    for menu in ("Save, or change", r"What now\?"):
        terminal.see(menu)
        terminal.press(ENTER)


def saved():
    return llama("show", "smollm2-135m-instruct", "--json").json()["provider"]


def assert_answers(url):
    status, answer = chat(url)
    assert status == 200 and "Paris" in answer


def test_a_chat(port):
    with wizard(port) as terminal:
        enter_at_every_step(terminal, 0)
        terminal.say("/set temperature 0" + ENTER)
        terminal.see("temperature 0\n.+\n>>>")
        terminal.say(FRANCE + ENTER)
        terminal.see(r"is Paris[\s\S]*\d+ tokens in")
        terminal.say(CTRL_D)
        assert terminal.finish() == 0
    assert (saved()["quantization"]["type"], saved()["max_seq_len"], saved()["max_batch_size"]) == ("fp8", 8192, None)


@pytest.mark.slow
def test_a_coding_agent(port, tmp_path):
    with wizard(port, PATH=tmp_path) as terminal:  # where no tool is installed, so the first is the default
        enter_at_every_step(terminal, 1)
        terminal.see("Which tool")
        terminal.press(ENTER)
        assert terminal.finish() == 0
    settings = tomllib.loads(re.search(r'(?ms)^model = .*^wire_api = "\w+"', terminal.text)[0])
    assert_answers(settings["model_providers"]["llama-wizard"]["base_url"].removesuffix("/v1"))
    assert (settings["model_context_window"], saved()["quantization"]["type"]) == (8192, "int8")


@pytest.mark.slow
def test_a_teams_server(port):
    with wizard(port) as terminal:
        enter_at_every_step(terminal, 2, "host")
        assert terminal.finish() == 0
    assert_answers(f"http://127.0.0.1:{port}")
    assert saved()["max_batch_size"] == 8


@pytest.mark.slow
def test_a_search_over_documents(port):
    def post(route, **body):
        request = Request(
            f"http://127.0.0.1:{port}/v1/{route}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urlopen(request, timeout=HANG_SECONDS) as reply:
            return json.load(reply)

    with wizard(port) as terminal:
        enter_at_every_step(terminal, 3, "embeddings")
        assert terminal.finish() == 0
    embedder, answerer = re.search(r"(\S+) makes the embeddings and (\S+) answers", terminal.text).groups()
    passages = ["Llamas live in the Andes.", "The capital of France is Paris."]
    asked, *vectors = (
        each["embedding"] for each in post("embeddings", model=embedder, input=[FRANCE, *passages])["data"]
    )
    _, found = max(zip((sum(map(float.__mul__, asked, vector)) for vector in vectors), passages, strict=True))
    assert found == passages[1]
    messages = [{"role": "user", "content": f"{found}\n\n{FRANCE}"}]
    reply = post("chat/completions", model=answerer, messages=messages, temperature=0, max_tokens=12)
    assert "Paris" in reply["choices"][0]["message"]["content"]


def test_going_back_twice_leaves_a_clean_screen_and_conda_can_be_chosen(tiny_llama, tmp_path):
    (tmp_path / "micromamba").touch(0o755)  # it is only looked for, since nothing is built
    env = environment(PATH=tmp_path, MAMBA_EXE="", CONDA_EXE="")
    with Terminal("setup", "demo", "--no-download", columns=60, rows=24, env=env) as terminal:
        terminal.answer("purpose")
        terminal.answer("model", str(tiny_llama))
        terminal.see(r"Step 3 of 6[\s\S]*Esc goes back")
        first = terminal.text
        terminal.answer("quantization")
        terminal.answer("max_seq_len", "0")
        terminal.see("0 is too small")
        terminal.answer("max_seq_len")
        terminal.at("max_batch_size", ESCAPE)
        terminal.at("max_seq_len", ESCAPE)
        terminal.see(r"Step 3 of 6[\s\S]*Esc goes back")
        assert terminal.text == first and first.startswith("llama-wizard")

        terminal.press(ENTER * 3)  # faster than the screen is drawn
        terminal.see(
            r"\Allama-wizard  Step 6 of 6[\s\S]*conda +[\d.]+ GiB +has micromamba.*\n +docker .* missing +needs"
        )
        terminal.at("environment", DOWN * 2 + ENTER)
        terminal.choose("save")
        assert terminal.finish() == 0
        assert "?" not in terminal.text and "Step" not in terminal.text
    assert store.load("demo").environment.type == "conda"
