"""The remote provider against a real Ollama from conda-forge."""

import json
import shutil
from contextlib import closing

import pytest

from llama_wizard.distributions import store
from llama_wizard.errors import OptionError
from llama_wizard.generation import Message, Request, Sampling
from llama_wizard.providers.protocol import generate
from llama_wizard.providers.registry import start_provider
from support.cli import FRANCE, llama
from support.distributions import chat, running
from support.real_tools import real_ollama

pytestmark = pytest.mark.slow

MODELFILE = '''FROM .
TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
PARAMETER num_thread 1
'''
RUN_FILE = """
version: 2
image_name: demo
providers:
  inference:
  - provider_id: ollama
    provider_type: remote::ollama
    config:
      url: ${env.OLLAMA_URL}
models:
- {model_id: smol, provider_id: ollama}
server: {port: 0}
"""


@pytest.fixture
def ollama_url(tmp_path, smol_folder):
    with real_ollama(tmp_path) as ollama:
        ollama.create("smol", MODELFILE, shutil.copytree(smol_folder, tmp_path / "smol"))
        yield ollama.url


def test_a_llama_stack_file_reaches_ollama(ollama_url, monkeypatch):
    monkeypatch.setenv("OLLAMA_URL", ollama_url)
    assert "The model generates" in llama("install", "-", stdin=RUN_FILE).err
    assert "Paris" in llama("run", "demo", FRANCE, "--temperature", 0, "--max-tokens", 12).out
    assert "ollama pull absent" in llama("run", "demo", "Hi", "--model", "absent", code=2).err

    question = [Message("user", FRANCE)]
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    with closing(start_provider(store.load("demo").provider)) as provider:
        *pieces, last = generate(provider, Request(question, Sampling(temperature=0, max_tokens=3, logprobs=2)))
        assert (last.finish_reason, last.usage.completion_tokens) == ("length", 3)
        assert [len(score.alternatives) for piece in pieces for score in piece.scores] == [2, 2, 2]
        shaped = generate(provider, Request(question, Sampling(temperature=0, max_tokens=30), json_schema=schema))
        assert json.loads("".join(chunk.text for chunk in shaped)) == {"city": "Paris"}
        *pieces, last = generate(provider, Request(FRANCE, Sampling(temperature=0, max_tokens=2)))
        assert [bool(piece.text) for piece in pieces] == [True, True] and last.finish_reason == "length"
        with pytest.raises(OptionError, match="Ollama to honour logit_bias"):
            next(generate(provider, Request(question, Sampling(logit_bias={1: 5}))))

    llama("start", "demo")
    try:
        assert "Paris" in chat(running()["url"])[1]
    finally:
        llama("stop", "demo")
