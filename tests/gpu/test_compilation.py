import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from llama_wizard.providers.reference.kernels.gpu.tiles import shared_memory
from support import gpu as cards
from support.real_tools import kept

pytestmark = pytest.mark.slow

KIBIBYTES = {"T4": 64, "A100": 163, "RTX4090": 99, "H100": 227}


def compile_for(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(kept("triton", Path.mkdir))}
    environment |= {"TRITON_DISABLE_LINE_INFO": "1", **variables}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def compiled():
    # The assembler's optimizations take time, and change nothing that these tests assert.
    with ThreadPoolExecutor(min(len(KIBIBYTES), os.cpu_count())) as pool:
        return dict(zip(KIBIBYTES, pool.map(partial(compile_for, DISABLE_PTXAS_OPT="1"), KIBIBYTES), strict=True))


@pytest.mark.parametrize("name", KIBIBYTES)
def test_every_kernel_compiles_within_the_cards_shared_memory(compiled, name):
    assert compiled[name].returncode == 0, compiled[name].stderr[-4000:]
    kernels, gpu = [json.loads(line) for line in compiled[name].stdout.splitlines()], getattr(cards, name)
    assert {kernel["kernel"] for kernel in kernels} == {
        "prepare",
        "multiply",
        "widen",
        "finish",
        "rotate_and_store",
        "attend",
        "merge_splits",
        "route",
        "group_pairs",
        "multiply_experts",
        "combine",
        "convolve",
        "delta_rule",
        "draw",
    }
    assert shared_memory(gpu) == KIBIBYTES[name] * 1024
    assert [kernel for kernel in kernels if kernel["shared"] > shared_memory(gpu)] == []
    assert all(kernel["fp8_mma"] == kernel["options"].get("FP8_CORES", False) for kernel in kernels)
    assert any(kernel["fp8_mma"] for kernel in kernels) == gpu.has_fp8_cores


@pytest.mark.parametrize("name", ["A100", "RTX4090", "H100"])
def test_decoding_loads_the_next_block_while_it_attends_to_one(compiled, name):
    kernels = [json.loads(line) for line in compiled[name].stdout.splitlines()]
    options = {"QUERIES": 16, "HEAD_DIM": 128}.items()
    assert [kernel["buffers"] for kernel in kernels if options <= kernel["options"].items()] == [2]


def test_the_busiest_kernels_spill_nothing_and_a_lone_token_needs_no_barrier():
    done = compile_for("H100", "busiest", "--machine-code")
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    lone = [kernel for kernel in kernels if kernel["options"].get("TOKENS") == 1]
    assert [(kernel["options"]["FORMAT"], kernel["loop_barriers"]) for kernel in lone] == [("e4m3", 0), ("int4", 0)]
    for kernel in lone:
        options = kernel["options"]
        weights_for_a_thread = options["ROWS"] * options["COLUMNS"] / (32 * options["num_warps"])
        assert kernel["loop_instructions"] / weights_for_a_thread < 7
