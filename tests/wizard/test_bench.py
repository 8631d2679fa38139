import itertools
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from llama_wizard import hardware
from llama_wizard.generation import Chunk
from llama_wizard.providers.protocol import ProviderInfo
from llama_wizard.wizard.actions import benchmark
from support.cli import llama

TICK = 0.25  # seconds


def use_clock(monkeypatch, read):
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=read))


class KnownSpeed:
    """Takes a set time for each token of a prompt and of an answer, on a clock of its own."""

    info = ProviderInfo("known", "", max_seq_len=96, has_chat_template=True)

    def __init__(self, slowdowns):
        self.now = 1000.0
        self.prompts = []
        self._slowdowns = iter(slowdowns)

    def submit(self, request, sink):
        slowdown = next(self._slowdowns)
        self.prompts.append(request.prompt)
        self.now += len(request.prompt) * slowdown / 500
        for _ in range(request.sampling.max_tokens):
            sink(Chunk("x"))
            self.now += slowdown / 20


def test_speeds_are_medians_that_leave_out_the_warm_up_and_the_cache(tiny_llama, monkeypatch):
    provider = KnownSpeed(slowdowns=[100, 10, 1, 2])
    use_clock(monkeypatch, lambda: provider.now)
    monkeypatch.setattr(benchmark, "running", lambda *_, **__: nullcontext(provider))
    report = llama("bench", tiny_llama, "--rounds", 3, "--no-quality", "--json").json()
    assert report["prompt_tokens"] == 64 and report["batched_decode_tokens_per_second"] is None
    assert report["prefill_tokens_per_second"] == pytest.approx(500 / 2)
    assert report["decode_tokens_per_second"] == pytest.approx(20 / 2)
    assert len({prompt[0] for prompt in provider.prompts}) == 4


def test_bench_reports_speed_memory_and_accuracy(tiny_llama, monkeypatch):
    use_clock(monkeypatch, itertools.count(step=TICK).__next__)
    report = llama("bench", tiny_llama, "--rounds", 1, "--max-batch-size", 2, "--json").json()
    assert (report["model"], report["prompt_tokens"], report["streams"]) == (str(tiny_llama), 256, 2)
    # One tick passes before each token, the first included.
    assert report["prefill_tokens_per_second"] == 256 / TICK
    assert report["decode_tokens_per_second"] == report["batched_decode_tokens_per_second"] == 1 / TICK
    assert 2**26 < report["peak_resident_bytes"] < 2**36
    quality = report["quality"]
    assert 0 < quality["kl"] < 0.02
    assert quality["perplexity"] == pytest.approx(quality["reference_perplexity"], rel=0.05)


def test_bench_prints_a_table_and_can_skip_accuracy(tiny_llama):
    table = llama("bench", tiny_llama, "--rounds", 1, "--no-quality").out
    assert re.fullmatch(
        r"Prefill, 256 tokens +[\d.]+ tokens/s\nDecode, 1 stream .*\nPeak resident memory .*iB\n", table
    )


def test_bench_needs_room_to_measure(tiny_llama):
    assert "--max-seq-len 64" in llama("bench", tiny_llama, "--max-seq-len", 16, code=2).err


def test_bench_keeps_the_speeds_when_the_unquantized_model_does_not_fit(tiny_llama, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 600_000)
    result = llama("bench", tiny_llama, "--rounds", 1, "--max-seq-len", 64, "--json")
    assert result.json()["quality"] is None and result.json()["decode_tokens_per_second"] > 0
    assert "Accuracy was not measured" in result.err
