import json
import subprocess
import tomllib

import pytest
import yaml

from llama_wizard.distributions import store
from llama_wizard.distributions.targets import resolve_target
from llama_wizard.wizard.actions.tool_settings import TOOLS, Connection
from support.cli import llama

URL = "http://127.0.0.1:9000"


@pytest.fixture
def demo(tiny_llama, monkeypatch):
    monkeypatch.setenv("MY_KEY", "open-sesame")
    flags = {"name": "demo", "max_seq_len": 64, "port": 9000, "api_key": "${env.MY_KEY}"}
    store.save(resolve_target(str(tiny_llama), flags))


def settings(tool):
    result = llama("connect", tool, "demo")
    assert "sesame" not in result.out + result.err
    assert "has a context of 64 tokens" in result.err and "`llama start demo`" in result.err
    return result.out


def exported(script):
    listing = subprocess.check_output(["/bin/sh", "-c", f"{script}\n/usr/bin/env -0"], text=True)
    return dict(entry.split("=", 1) for entry in listing.split("\0") if entry)


def test_each_tool_gets_the_address_the_model_the_context_and_the_keys_name(demo):
    codex = tomllib.loads(settings("codex"))
    provider = codex["model_providers"][codex["model_provider"]]
    assert (codex["model"], codex["model_context_window"]) == ("demo", 64)
    assert (provider["base_url"], provider["wire_api"], provider["env_key"]) == (f"{URL}/v1", "responses", "MY_KEY")

    claude = exported(settings("Claude-Code"))
    assert (claude["ANTHROPIC_BASE_URL"], claude["ANTHROPIC_AUTH_TOKEN"]) == (URL, "open-sesame")
    assert claude["ANTHROPIC_MODEL"] == claude["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "demo"

    opencode = json.loads(settings("opencode"))
    provider = opencode["provider"][opencode["model"].removesuffix("/demo")]
    assert provider["options"] == {"baseURL": f"{URL}/v1", "apiKey": "{env:MY_KEY}"}
    assert provider["models"]["demo"]["limit"] == {"context": 64, "output": 16}

    [model] = yaml.safe_load(settings("continue"))["models"]
    assert (model["model"], model["apiBase"], model["apiKey"]) == ("demo", f"{URL}/v1", "${{ secrets.MY_KEY }}")

    page = exported(settings("open-webui"))
    assert (page["OPENAI_API_BASE_URL"], page["OPENAI_API_KEY"]) == (f"{URL}/v1", "open-sesame")


def test_with_no_target_the_address_is_the_fronts(demo, tiny_llama):
    assert "--api-key" in llama("connect", "codex", code=2).err
    store.save(resolve_target(str(tiny_llama), {"name": "open", "port": 9000}))
    provider = tomllib.loads(llama("connect", "codex").out)["model_providers"]["llama-wizard"]
    assert provider["base_url"] == "http://127.0.0.1:8321/v1" and "env_key" not in provider


def test_a_name_stays_text():
    odd = Connection(URL, "a'b\"c $(echo) \\ 🦙", None, None)
    assert tomllib.loads(TOOLS["codex"].settings(odd))["model"] == odd.model
    assert exported(TOOLS["claude"].settings(odd))["ANTHROPIC_MODEL"] == odd.model


def test_an_unknown_tool_or_no_model_says_what_to_do():
    assert "codex, claude" in llama("connect", "vim", code=2).err
    assert "llama setup" in llama("connect", "codex", code=2).err
