"""The benchmark's arithmetic and reports. Nothing here is timed."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

REPOSITORY = Path(__file__).parent.parent
sys.path.append(str(REPOSITORY))  # benchmarks/ is not installed

from benchmarks import chart, report  # noqa: E402
from benchmarks.engines import llama_bench  # noqa: E402
from benchmarks.names import BENCH_Q4, BENCH_Q8, FP8, GGUF, INT4, LLAMA_Q4, LLAMA_Q8, MACHINE, OLLAMA  # noqa: E402
from benchmarks.processes import BenchmarkError  # noqa: E402
from benchmarks.results import Results  # noqa: E402
from benchmarks.targets import judge  # noqa: E402
from benchmarks.timing import Stream, decode_rate  # noqa: E402


def results_of(**samples: dict[str, list[float]]) -> Results:
    return Results("some/model", "a <processor>", 2, weights_bytes={FP8: 10**9}, samples=samples)


def test_decode_rate_leaves_out_prefill() -> None:
    assert decode_rate([Stream(0, [10, 10.5, 11], 3)]) == pytest.approx(2)


def test_decode_rate_counts_every_token_of_a_speculated_step() -> None:
    assert decode_rate([Stream(0, [1, 2, 3], 9)]) == pytest.approx(4)


def test_decode_rate_covers_only_the_time_when_all_streams_ran() -> None:
    early, late = Stream(0, [0, 5, 6, 7], 4), Stream(0, [5, 6, 7, 7.1], 4)
    assert decode_rate([early, late]) == pytest.approx(2)


def test_streams_served_one_after_another_are_not_a_batch() -> None:
    with pytest.raises(ValueError, match="same time"):
        decode_rate([Stream(0, [1, 2], 2), Stream(0, [3, 4], 2)])


def test_a_ratio_pairs_samples_of_the_same_round() -> None:
    results = results_of(decode={FP8: [10, 20, 40], OLLAMA: [5, 40, 20]})
    assert results.median("decode", FP8) == results.median("decode", OLLAMA) == 20
    assert results.ratio(("decode", FP8), ("decode", OLLAMA)) == 2
    assert results.ratio(("decode", FP8), ("decode", LLAMA_Q8)) is None


def test_the_best_peer_is_the_fastest_with_at_least_eight_bits() -> None:
    (verdict,) = judge(results_of(decode={FP8: [22], OLLAMA: [20], LLAMA_Q8: [10], LLAMA_Q4: [40]}))
    assert "Ollama" in verdict.against
    assert verdict.value == pytest.approx(1.1)
    assert not verdict.met


@pytest.mark.parametrize(("ours", "met"), [(1, True), (2, True), (3, False)])
def test_less_memory_is_better(ours: float, met: bool) -> None:
    (verdict,) = judge(results_of(memory={FP8: [ours], OLLAMA: [2]}))
    assert verdict.met is met


def test_bandwidth_share_is_bytes_read_over_the_limit() -> None:
    (verdict,) = judge(results_of(decode={FP8: [36]}, bandwidth={MACHINE: [40e9]}))
    assert verdict.value == pytest.approx(0.9)
    assert verdict.met


def test_the_report_shows_only_what_was_measured() -> None:
    text = report.markdown(results_of(decode={FP8: [22], OLLAMA: [20]}, kl={FP8: [0.01]}))
    assert "| llama-wizard FP8 | 22.0 | 0.0100 |" in text
    assert "| Ollama Q8_0 | 20.0 |  |" in text
    assert "**missed**" in text
    assert "Prefill" not in text
    assert "transformers" not in text


def test_bars_are_proportional() -> None:
    drawing = ElementTree.fromstring(chart.svg(results_of(decode={FP8: [30], OLLAMA: [15]})))
    ours, peer = (float(bar.attrib["width"]) for bar in drawing.findall("{*}rect"))
    assert ours == 2 * peer


def test_on_the_peers_own_file_we_must_be_ahead_and_no_larger() -> None:
    results = results_of(batch={GGUF: [45], LLAMA_Q4: [40], BENCH_Q4: [50]}, weights={GGUF: [104], LLAMA_Q4: [100]})
    assert [(verdict.value, verdict.met) for verdict in judge(results)] == [(0.9, False), (1.04, True)]


def test_int4_is_judged_against_four_bit_peers_under_the_name_given_to_a_llama_bench() -> None:
    results = results_of(prefill={INT4: [70], LLAMA_Q4: [40], BENCH_Q4: [50], BENCH_Q8: [60]})
    results.llama_bench_name = "a fork"
    (verdict,) = judge(results)
    assert (verdict.against, verdict.value, verdict.met) == ("best peer: a fork Q4_K_M", 1.4, True)


@pytest.mark.parametrize(
    ("usage", "ending"),
    [
        ("--n-prompt --n-depth", "-o json -p 0 -n 32 -d 3000 -r 1"),
        ("--n-prompt --run-time-repack -gp", "-o json -rtr 1 -p 0 -n 0 -gp 3000,32 -r 1"),
    ],
)
def test_a_llama_bench_gets_the_options_that_it_lists(tmp_path: Path, usage: str, ending: str) -> None:
    program, log = tmp_path / "llama-bench", tmp_path / "log"
    result = '[\n==== Repacked 2 tensors\n{"avg_ts": 4.0, "samples_ts": [ 1.5, 2.5, 8 ]\n}]'
    program.write_text(f"#!/bin/sh\n[ $1 = --help ] && echo '{usage}' && exit\necho \"$@\" >&2\necho '{result}'\n")
    program.chmod(0o755)
    peer = llama_bench.LlamaBench(program, Path("a.gguf"), 2, log, llama_bench.read_usage(program, log))
    assert peer.decode(32, depth=3000) == 2.5
    assert log.read_text().strip().endswith(ending)


def test_another_program_is_not_taken_for_a_llama_bench(tmp_path: Path) -> None:
    with pytest.raises(BenchmarkError, match="not a llama-bench"):
        llama_bench.read_usage(Path(sys.executable), tmp_path / "log")
    with pytest.raises(BenchmarkError, match="no program"):
        llama_bench.read_usage(tmp_path / "absent", tmp_path / "log")


def test_saved_samples_render_again(tmp_path: Path) -> None:
    results = results_of(prefill={FP8: [90, 100], LLAMA_Q8: [30, 30]})
    results.save(tmp_path / "run.json")
    command = [sys.executable, "-m", "benchmarks.compare", "--render", str(tmp_path / "run.json")]
    printed = subprocess.run(command, cwd=REPOSITORY, check=True, capture_output=True, text=True)
    assert printed.stdout == report.markdown(results) + "\n"
