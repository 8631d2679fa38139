import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.load import verdicts
from support.cli import environment

TIMED = {"no stream stalls", "health checks are prompt", "HTTP keeps the engine's throughput"}
COSTLY = {"is_right": True, "longest_pause": 0.2, "slowest_health": 0.1}
SOAK = {
    "faults": {},
    "logged_failures": 0,
    "kv_blocks_used": 0,
    "answers_under_way": 0,
    "resident_bytes": {"second_quarter": 100, "last_quarter": 102},
}


@pytest.mark.parametrize(
    ("change", "target"),
    [
        ({"faults": {"a request hung": 1}}, "every request is answered as it should be"),
        ({"logged_failures": 1}, "the server logs no failure"),
        ({"kv_blocks_used": 1}, "every KV block is free"),
        ({"resident_bytes": {"second_quarter": 100, "last_quarter": 104}}, "memory is flat"),
        ({"preemptions": 0, "same_alone": [True]}, "a full pool preempts, and changes no answer"),
        ({"preemptions": 3, "same_alone": [True, False]}, "a full pool preempts, and changes no answer"),
        ({"ratio": 0.89}, "HTTP keeps the engine's throughput"),
        ({"costly": {"a": COSTLY, "b": COSTLY | {"longest_pause": 4}}}, "no stream stalls"),
        ({"costly": {"a": COSTLY | {"slowest_health": 2}}}, "health checks are prompt"),
        (
            {"costly": {"a": COSTLY | {"is_right": False}}},
            "every costly request gets its right status",
        ),
    ],
)
def test_each_target_can_be_missed(change, target):
    report = SOAK | {"ratio": 0.95, "costly": {"a": COSTLY}} | change
    assert [name for name, is_met in verdicts(report).items() if not is_met] == [target]


def test_a_target_that_was_not_measured_does_not_count_as_met():
    assert {name for name, is_met in verdicts(SOAK).items() if is_met is None} >= TIMED


@pytest.mark.slow
def test_a_short_run_measures_every_target_and_meets_those_that_are_not_timed(tiny_llama):
    flags = [f"--model={tiny_llama}", "--requests=400", "--clients=24", "--rounds=1", "--pool-share=0.25"]
    flags += ["--context=384", "--costly-context=256"]  # its tokens are bytes, so its prompts are long
    command = [sys.executable, "-m", "benchmarks.load", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment(), capture_output=True, text=True)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert report["not_measured"] == [] and set(report["missed"]) <= TIMED, done.stdout
    assert report["statuses"]["whole 200"] == 280 and report["cancelled_answers"] > 0
    assert report["kv_blocks"] == 16 * 384 // 32 // 4 and report["preemptions"] > 0
