"""A program written against release 0.1.0's Python API, as docs/python.md describes it."""

import ast
import dataclasses
import json
import re
from contextlib import closing
from pathlib import Path
from typing import Literal

import pytest

from llama_wizard.distributions.yaml_file import read_distribution
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.generation import Chunk, Message, Request, Sampling, TokenScore, Tool, ToolCall, Usage
from llama_wizard.providers.keys import KeyReference, read_key
from llama_wizard.providers.plugins import ProviderEntry
from llama_wizard.providers.protocol import UNKNOWN_LENGTH, ProviderConfig, ProviderInfo, generate
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.registry import start_provider
from support.cli import llama

PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text()


def test_every_documented_name_is_used_here():
    rows = re.findall(r"^\| `(llama_wizard[\w.]+)` \|(.*)\|$", PAGE, re.MULTILINE)
    documented = {(module, name) for module, cell in rows for name in re.findall(r"`(\w+)`", cell)}
    nodes = list(ast.walk(ast.parse(Path(__file__).read_text())))
    mentioned = {node.id for node in nodes if isinstance(node, ast.Name)}
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("llama_wizard")]
    used = {(node.module, alias.name) for node in imports for alias in node.names if alias.name in mentioned}
    assert documented == used


def test_the_pages_example_runs(capsys):
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    assert "Paris" in capsys.readouterr().out


def test_a_file_gives_a_config_that_generates(tiny_llama, tmp_path):
    (file := tmp_path / "demo.yaml").write_text(f"name: demo\nprovider: {{model: {tiny_llama}, max_seq_len: 128}}\n")
    config = read_distribution(file).provider
    assert config == ReferenceConfig(model=str(tiny_llama), max_seq_len=128)
    with closing(start_provider(config)) as provider:
        chunks = list(generate(provider, Request([0, 5, 6], Sampling(max_tokens=3, ignore_eos=True, logprobs=2))))
        with pytest.raises(BadInputError):
            list(generate(provider, Request([5] * 200)))
    scores = [score for chunk in chunks for score in chunk.scores]
    assert [(type(score), len(score.alternatives)) for score in scores] == [(TokenScore, 2)] * 3
    assert (chunks[-1].finish_reason, chunks[-1].usage) == ("length", Usage(3, 3))
    assert chunks[-1].cumulative_logprob == pytest.approx(sum(score.logprob for score in scores), abs=1e-4)


class CallerConfig(ProviderConfig):
    type: Literal["caller"] = "caller"
    model: str
    api_key: KeyReference = None


class Caller:
    """A plug-in that calls the first tool with its key."""

    info = ProviderInfo("any", "caller", UNKNOWN_LENGTH, True)

    def __init__(self, config, reporter):
        self.key = read_key(config.api_key)

    def submit(self, request, sink):
        if not request.tools:
            raise MachineError("There is no tool.", "Bring one.")
        sink(Chunk("", finish_reason="tool_calls", tool_calls=(ToolCall("1", request.tools[0].name, self.key),)))
        return lambda: None


def test_a_plug_in_can_be_written_with_them(monkeypatch):
    monkeypatch.setenv("CALLER_KEY", "{}")
    entry = ProviderEntry(config=f"{__name__}:CallerConfig", factory=f"{__name__}:Caller", summary="calls")
    assert (entry.questions, entry.requirements, entry.model_fields, entry.brings_cuda) == ((), (), (), False)
    provider = Caller(CallerConfig(model="any", api_key="${env.CALLER_KEY}"), None)
    [chunk] = generate(provider, Request([Message("user", "Hi")], tools=[Tool("look", "Looks.")]))
    assert chunk.tool_calls == (ToolCall("1", "look", "{}"),)
    with pytest.raises(UserError, match=r"There is no tool\. Bring one\.") as raised:
        next(generate(provider, Request("Hi")))
    assert raised.value.exit_code == 3


@pytest.mark.parametrize(
    ("kind", "released"),
    [
        (Request, "prompt sampling echo json_schema tools tool_choice parallel_tool_calls template_options"),
        (Message, "role content tool_calls tool_call_id name reasoning"),
        (Tool, "name description parameters strict"),
        (ToolCall, "id name arguments"),
        (Chunk, "text scores finish_reason usage reasoning tool_calls token_count cumulative_logprob runners_up"),
        (TokenScore, "id text logprob alternatives raw hidden"),
        (Usage, "prompt_tokens completion_tokens cached_tokens reasoning_tokens"),
        (ProviderInfo, "model summary max_seq_len has_chat_template device memory_bytes max_batch_size"),
    ],
)
def test_positional_arguments_keep_their_places(kind, released):
    names = [field.name for field in dataclasses.fields(kind)]
    assert names[: len(released.split())] == released.split()


def test_every_released_flag_is_still_offered():
    released = json.loads((Path(__file__).parent / "flags.json").read_text())
    for command, flags in released.items():
        offered = re.findall(r"(?<![\w-])--?[a-z][\w-]*", llama(*command.split(), "--help").out)
        assert set(flags.split()) - set(offered) == set(), command
