"""The reference provider through the public Python API."""

import queue
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from llama_wizard.errors import BadInputError, ContextLengthError, UserError
from llama_wizard.generation import Message, Request, Sampling
from llama_wizard.providers.protocol import generate
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.engine.loop import Engine
from llama_wizard.providers.registry import start_provider
from support.engine import greedy
from support.models import SMOL, edit_json


@pytest.fixture(scope="module")
def smol():
    with closing(start_provider(ReferenceConfig(model=SMOL, quantization="fp8", max_seq_len="1k"))) as provider:
        yield provider


@pytest.fixture
def start(tiny_llama):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            closing(start_provider(ReferenceConfig(**{"model": str(tiny_llama), **settings})))
        )


def answer(provider, prompt, sampling, **options):
    chunks = list(generate(provider, Request(prompt, sampling, **options)))
    return "".join(chunk.text for chunk in chunks), chunks[-1]


def test_a_chat_ends_by_itself_and_its_next_turn_reuses_the_cache(smol):
    chat = [Message("user", "What is the capital of France?")]
    text, first = answer(smol, chat, greedy(200))
    assert ("Paris" in text, "<|im_end|>" in text, first.finish_reason) == (True, False, "stop")
    _, second = answer(smol, [*chat, Message("assistant", text), Message("user", "And of Italy?")], greedy(2))
    assert second.usage.cached_tokens == first.usage.prompt_tokens + first.usage.completion_tokens - 1


def test_a_stop_string_across_tokens_never_leaks(smol):
    text, last = answer(smol, "1, 2, 3, 4,", greedy(30, stop=("6, 7",)))
    assert (text, last.finish_reason, last.stop_string) == (" 5, ", "stop", "6, 7")


def test_echo_scores_the_prompt(smol):
    text, last = answer(smol, "The cat sat", greedy(0, logprobs=2), echo=True)
    assert text == "".join(score.text for score in last.scores) == "The cat sat"
    assert [len(score.alternatives) for score in last.scores] == [0, 2, 2]


def test_the_default_length_never_exceeds_the_context(start):
    assert start().info.max_seq_len == 512
    with pytest.raises(BadInputError, match="512 or less"):
        start(max_seq_len=513)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "error", "cause"),
    [
        ([5] * 64, None, ContextLengthError, "maximum context length is 64 .* has 64 tokens"),
        ("a" * 10**6, 5, ContextLengthError, r"has at least \d{5} tokens"),
        ([], 1, BadInputError, "empty"),
        ([263], 1, BadInputError, "0 to 262"),
        ([-1], 1, BadInputError, "token id -1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_prompt_is_refused_at_once(start, prompt, max_tokens, error, cause):
    with pytest.raises(error, match=cause):
        start(max_seq_len=64).submit(Request(prompt, greedy(max_tokens)), print)


def test_max_tokens_is_a_ceiling_that_the_context_may_lower(start):
    _, last = answer(start(max_seq_len=64), [5] * 60, greedy(65535, ignore_eos=True))
    assert (last.finish_reason, last.usage.completion_tokens) == ("length", 4)


def test_a_cancelled_answer_frees_its_slot_at_the_next_step(start):
    provider, chunks, handle = start(speculation="none"), [], queue.SimpleQueue()
    request = Request([5], greedy(500, ignore_eos=True))
    handle.put(provider.submit(request, lambda chunk: (chunks.append(chunk), handle.get(timeout=10)())))
    assert answer(provider, [6], greedy(3, ignore_eos=True))[1].usage.completion_tokens == 3
    assert len(chunks) == 1


def test_a_failing_reader_fails_alone(start):
    provider = start()
    provider.submit(Request([5], greedy(9)), lambda event: 1 / 0)
    assert answer(provider, [6], greedy(3, ignore_eos=True))[1].finish_reason == "length"
    assert provider.fault() is None


def test_a_dead_engine_fails_its_requests_and_says_so(start, monkeypatch):
    provider = start()
    monkeypatch.setattr(Engine, "step", lambda self, meanwhile: 1 / 0)
    for _ in range(2):
        with pytest.raises(UserError, match="engine stopped"):
            answer(provider, [5], Sampling())
    assert "ZeroDivisionError" in provider.fault()


def test_a_draft_model_leaves_the_answer_unchanged(start, tiny_neox):
    sampling = Sampling(temperature=0.5, seed=3, max_tokens=40, ignore_eos=True)
    assert answer(start(draft_model=str(tiny_neox)), "Hi", sampling) == answer(
        start(speculation="none"), "Hi", sampling
    )


def test_a_draft_model_with_another_vocabulary_is_refused(start):
    with pytest.raises(BadInputError, match="different vocabulary"):
        start(draft_model=SMOL)


def test_a_base_model_continues_the_text_of_a_chat(start, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "base")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    provider = start(model=str(folder))
    assert answer(provider, [Message("user", "Once")], greedy(8))[0] == answer(provider, "Once", greedy(8))[0]


def test_a_chat_is_read_and_scheduled_without_importing_a_framework(tiny_llama):
    code = """
import pathlib, sys
import llama_wizard.providers.reference.engine.loop, llama_wizard.providers.reference.text.answer
from llama_wizard.generation import Message, Request
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.text.model_text import ModelText
from llama_wizard.providers.reference.text.prompts import PromptReader

PromptReader(ModelText(pathlib.Path(sys.argv[1])), Limits(64, 1), 263).read(Request([Message("user", "Hi")]))
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", code, tiny_llama], text=True).split())
    assert "tokenizers" in modules
    assert modules & {"torch", "transformers", "llguidance", "pydantic", "fastapi", "questionary", "typer"} == set()
