"""Models that a real Ollama from conda-forge made."""

import json
import shutil

import httpx
import pytest

from llama_wizard.providers.reference.text.chat.renderer import tool_json
from support.cli import FRANCE, llama
from support.go_templates import CASES
from support.real_tools import real_ollama

pytestmark = pytest.mark.slow

GUIDE = """FROM smol
SYSTEM Your name is Zorbulon.
PARAMETER temperature 0
PARAMETER num_predict 20
PARAMETER stop " a "
"""


def rendered_by(ollama, template, chat, tools):
    def post(route, **body):
        answer = httpx.post(f"{ollama.url}/api/{route}", json=body | {"stream": False}, timeout=120, trust_env=False)
        assert answer.is_success, answer.text
        return answer.json()

    def call(each):
        return {"function": {"name": each.name, "arguments": json.loads(each.arguments)}}

    messages = [{"role": m.role, "content": m.content, "tool_calls": list(map(call, m.tool_calls))} for m in chat]
    post("create", model="case", template=template, **{"from": "smol"})
    answer = post("chat", model="case", messages=messages, tools=list(map(tool_json, tools)), _debug_render_only=True)
    return answer["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def made(tmp_path_factory, smol_folder):
    """Ollama's folder once it has stopped, and the prompts that it made of our Go templates."""
    home = tmp_path_factory.mktemp("real-ollama")
    with real_ollama(home) as ollama:
        ollama.create("smol", "FROM .\nPARAMETER num_thread 1\n", shutil.copytree(smol_folder, home / "smol"))
        ollama.create("guide", GUIDE)
        prompts = {name: rendered_by(ollama, *case[:3]) for name, case in CASES.items()}
    return home / "models", prompts


def test_ollama_renders_our_go_templates_as_we_expect(made):
    assert made[1] == {name: case[3] for name, case in CASES.items()}


def test_a_created_model_chats_with_ollama_stopped_and_is_never_changed(made, monkeypatch):
    def state():
        return {path: path.stat().st_mtime_ns for path in made[0].rglob("*")}

    monkeypatch.setenv("OLLAMA_MODELS", str(made[0]))
    before = state()
    assert "ollama:guide" in llama("models").out
    assert "Paris" in llama("run", "ollama:smol", FRANCE, "--temperature", 0, "--max-tokens", 12).out
    answer = llama("run", "guide", "What is your name?").out
    assert "Zorbulon" in answer and " a " not in answer
    assert state() == before
