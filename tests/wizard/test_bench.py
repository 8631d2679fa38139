import re

import pytest

from llama_wizard import hardware
from support.cli import llama


def test_bench_reports_speed_memory_and_accuracy(tiny_llama):
    report = llama("bench", tiny_llama, "--rounds", 1, "--max-batch-size", 2, "--json").json()
    assert (report["model"], report["prompt_tokens"], report["streams"]) == (str(tiny_llama), 256, 2)
    for phase in ("prefill", "decode", "batched_decode"):
        assert 0 < report[f"{phase}_tokens_per_second"] < 1e8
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
