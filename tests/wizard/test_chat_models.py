"""`llama chat` on real, tiny models: choosing one, switching, thinking, and stopping an answer."""

import json
import re
import shutil
import weakref
from contextlib import closing

import pytest

from llama_wizard.distributions import store
from llama_wizard.distributions.targets import resolve_target
from llama_wizard.providers.protocol import generate
from llama_wizard.providers.reference.provider import ReferenceProvider
from llama_wizard.wizard.actions import running
from llama_wizard.wizard.chat import conversation
from support.cli import lines, llama

SHORT = ("--temperature", 0, "--max-tokens", 4)
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "


@pytest.fixture
def prompts(monkeypatch):
    """Each request's model, and its prompt as that model read it."""
    seen, submit = [], ReferenceProvider.submit

    def record(self, request, sink):
        seen.append((self.info.model, self.detokenize(self.tokenize(request))))
        return submit(self, request, sink)

    monkeypatch.setattr(ReferenceProvider, "submit", record)
    return seen


def with_template(source, folder, template):
    shutil.copytree(source, folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_chat_takes_the_only_set_up_or_says_what_to_name(tiny_llama, prompts):
    assert "llama setup" in llama("chat", code=2).err
    store.save(resolve_target(str(tiny_llama), {"name": "one"}))
    llama("chat", *SHORT, stdin=lines("first", "second"))
    assert len(prompts) == 2 and "first" in prompts[1][1]
    store.save(resolve_target(str(tiny_llama), {"name": "two"}))
    assert "Name one: one, two." in llama("chat", code=2).err


def test_another_model_gets_the_turns_once_the_first_is_freed(tiny_llama, tiny_neox, prompts, monkeypatch):
    engines, start = weakref.WeakSet(), running.start_provider

    def start_alone(*arguments):
        assert not engines
        provider = start(*arguments)
        engines.add(provider._worker._engine)
        return provider

    monkeypatch.setattr(running, "start_provider", start_alone)
    store.save(resolve_target(str(tiny_neox), {"name": "other"}))
    typed = ("apple", "/model", "/model other", "/stats", "pear", f"/model {tiny_llama}", "plum")
    shown = llama("chat", tiny_llama, "--quantization", "int8", *SHORT, stdin=lines(*typed)).err
    assert [model for model, _ in prompts] == [str(tiny_llama), str(tiny_neox), str(tiny_llama)]
    assert "apple" in prompts[1][1] and "pear" in prompts[2][1]
    assert re.findall(r"Running in (\w+)", shown) == ["int8", "fp8", "int8"]
    assert "on this machine:\n  other\n" in shown and "counted with the next answer" in shown


def test_a_switch_that_fails_costs_nothing(tiny_llama, tmp_path, prompts):
    broken = shutil.copytree(tiny_llama, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"nonsense")
    typed = ("apple", "/model absent", "pear", f"/model {broken}", f"/save {tmp_path}/chat.json", "plum")
    shown = llama("chat", tiny_llama, *SHORT, stdin=lines(*typed)).err
    assert shown.count("Error: ") == 2 and shown.count("Running in") == 2
    assert prompts[-1][0] == str(tiny_llama) and "apple" in prompts[-1][1]
    assert json.loads((tmp_path / "chat.json").read_text())["model"] == str(tiny_llama)


def test_thinking_reaches_the_template(tiny_llama, tmp_path, prompts):
    switch = "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
    folder = with_template(tiny_llama, tmp_path / "thinker", TURNS + switch)
    typed = ("a", "/think off", "b", "/set think", "c", "/set nothink", "d", "/think hard", "/show")
    shown = llama("chat", folder, *SHORT, stdin=lines(*typed)).err
    llama("run", folder, "e", "--no-think", *SHORT)
    assert [prompt.endswith("</think>") for _, prompt in prompts] == [False, True, False, True, True]
    assert "Thinking can't be 'hard'" in shown and re.search("Thinking +off", shown)


def test_a_model_that_always_thinks_or_never_does_says_so(tiny_llama, tmp_path):
    folder = with_template(tiny_llama, tmp_path / "thinker", TURNS + "<think>{# </think> #}")
    shown = llama("chat", folder, "--no-think", *SHORT, stdin=lines("a")).err
    assert "always reasons" in shown and "`/think default`" in shown
    assert "this model can't think" in llama("chat", tiny_llama, stdin=lines("/think on")).err


def test_stats_count_an_answer_that_was_stopped(tiny_llama, monkeypatch):
    def counts(shown):
        return re.findall(r"(?:Context .*\]|Last prompt|Last answer|All answers) +(\d+)", shown)

    options = ("chat", tiny_llama, "--temperature", 0, "--speculation", "none")
    whole = llama(*options, stdin=lines("/set max_tokens 2", "a", "/set max_tokens 6", "b", "/stats")).err

    def press_ctrl_c_after_six_tokens(provider, request):
        written = 0
        with closing(generate(provider, request)) as chunks:
            for chunk in chunks:
                yield chunk
                if (written := written + chunk.token_count) == 6:
                    raise KeyboardInterrupt

    monkeypatch.setattr(conversation, "generate", press_ctrl_c_after_six_tokens)
    stopped = llama(*options, stdin=lines("/set max_tokens 2", "a", "/set max_tokens 99", "b", "/stats")).err
    assert counts(stopped) == counts(whole) and counts(whole)[2:] == ["6", "8"]
    assert "then stopped" in stopped and "then stopped" not in whole
