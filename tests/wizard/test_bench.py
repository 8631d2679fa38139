import itertools
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from llama_wizard import hardware
from llama_wizard.distributions import store
from llama_wizard.distributions.targets import resolve_target
from llama_wizard.generation import Chunk
from llama_wizard.providers.protocol import ProviderInfo
from llama_wizard.providers.reference.quantizer.quality import Quality
from llama_wizard.units import format_bytes
from llama_wizard.wizard.actions import benchmark, comparing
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


def test_a_list_of_quantizations_is_measured_as_each_is_alone(tiny_llama):
    options = ("bench", tiny_llama, "--rounds", 1, "--max-seq-len", 64, "--json", "--quantization")
    report = llama(*options, "fp8, INT8,{type: int4, group_size: 32},e4m3,fp32").json()
    fp8, int8, int4, fp32 = report["results"]
    assert int4["quantization"] == "{type: int4, group_size: 32}" and "int4 (groups of 32)" in int4["summary"]
    assert int4["weights_bytes"] < int8["weights_bytes"] < fp32["weights_bytes"]
    assert all(f"with {format_bytes(each['weights_bytes'])} of weights" in each["summary"] for each in (fp8, int4))
    assert fp32["quality"]["kl"] < int8["quality"]["kl"] < int4["quality"]["kl"]
    assert int8["quality"] == pytest.approx(llama(*options, "int8").json()["quality"])
    assert report["recommended"] in [each["quantization"] for each in report["results"]]


def test_the_comparison_explains_its_table_and_gives_a_command(tiny_llama):
    store.save(resolve_target(str(tiny_llama), {"name": "demo", "max_seq_len": 64}))
    table, meanings, advice = llama("bench", "demo", "--rounds", 1, "--quantization", "fp8,int8").out.split("\n\n")
    headers, *rows = map(str.split, table.splitlines())
    assert [row[0] for row in rows] == ["fp8", "int8"] and max(map(len, table.splitlines())) <= 60
    assert [line.split()[0] for line in meanings.splitlines()] == headers[1:] and "KL" in headers
    assert re.match(r"Recommended: (\w+), since [\s\S]*`llama configure demo --quantization \1 --yes`", advice)


def test_what_does_not_fit_is_left_out_and_speed_alone_recommends_nothing(tiny_llama, monkeypatch):
    monkeypatch.setattr(hardware, "available_memory", lambda: 600_000)
    result = llama("bench", tiny_llama, "--rounds", 1, "--max-seq-len", 64, "--quantization", "fp32,fp8")
    assert "fp32 is left out" in result.err and "\nfp8 " in result.out and "fp32" not in result.out
    assert "there is no recommendation" in result.out


def test_a_mistyped_quantization_is_refused_before_any_is_measured(tiny_llama):
    error = llama("bench", tiny_llama, "--quantization", "fp8,itn8", code=2).err
    assert "Did you mean 'int8'" in error and "Measuring" not in error


@pytest.mark.parametrize(
    ("speeds_and_kls", "best"),
    [
        ({"fp8": (20, 0.01), "int8": (19, 0.001), "int4": (35, 0.09)}, "int8"),
        ({"fp8": (20, 0.01), "int8": (15, 0.001), "none": (10, 0)}, "fp8"),
        ({"int8": (20, 0.001), "int4": (35, 0.015)}, "int4"),
        ({"fp8": (20, 0.03), "int4": (35, 0.2)}, "fp8"),
    ],
)
def test_the_fastest_close_one_is_recommended_unless_a_closer_one_is_as_fast(speeds_and_kls, best):
    results = [
        comparing.Result(name, 1, {"decode_tokens_per_second": speed}, Quality(1, kl, 1, 1))
        for name, (speed, kl) in speeds_and_kls.items()
    ]
    assert comparing.recommend(results)[0].quantization == best
