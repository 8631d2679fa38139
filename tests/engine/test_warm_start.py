"""A start from the weight cache needs neither torch nor the checkpoint's bytes."""

import json
import shutil
import struct
import sys
import zlib

import pytest
import torch
from safetensors.torch import load_file

from llama_wizard import weight_cache
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.schemes import Scheme
from support.cli import llama, spawn
from support.engine import FP8, FP32, load, logits_of, random_tokens

TOKENS = random_tokens(8)
LISTING_IMPORTS = """
import sys
from llama_wizard.wizard.cli import main
try:
    main()
finally:
    print(sorted({"torch", "transformers", "huggingface_hub"} & set(sys.modules)), file=sys.stderr)
"""


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def weights(request, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    if request.param.endswith(".bin"):
        torch.save(load_file(folder / "model.safetensors"), folder / request.param)
        (folder / "model.safetensors").unlink()
    return folder / request.param


def test_a_warm_start_imports_no_torch(weights):
    arguments = ("run", weights.parent, "Hello", "--temperature", 0, "--max-tokens", 5)
    cold = llama(*arguments)
    warm = spawn(*arguments, program=(sys.executable, "-c", LISTING_IMPORTS))
    assert warm.out == cold.out and warm.err.splitlines()[-1] == "[]"


@pytest.mark.parametrize("scheme", [FP8, Scheme("bf16"), FP32], ids=str)
def test_overwriting_the_checkpoint_changes_no_running_model(weights, scheme):
    loaded = load(weights.parent, scheme)
    expected = logits_of(loaded.forward, TOKENS)
    with weights.open("r+b") as file:  # in place, as cp does
        file.write(bytes(weights.stat().st_size))
    assert torch.equal(logits_of(loaded.forward, TOKENS), expected)


def test_a_cache_file_of_the_first_version_is_replaced_without_complaint(tiny_llama):
    index = json.dumps({"model": str(tiny_llama), "data_bytes": 0, "arrays": {}, "version": 1}).encode()
    weight_cache.name_folder(str(tiny_llama))
    old = weight_cache.model_folder(str(tiny_llama)) / "0123456789abcdef0123.weights"
    old.write_bytes(index + struct.pack("<QI8s", len(index), zlib.crc32(index), b"LWWEIGHT"))
    load(tiny_llama)
    assert [file.scheme for file in weight_cache.cached_files()] == [str(FP8)]


def test_an_unchanged_cache_file_is_summed_only_once(tiny_llama, monkeypatch):
    load(tiny_llama)
    monkeypatch.setattr(library, "checksum", lambda *arguments: pytest.fail("summed again"))
    assert load(tiny_llama).decision.caches_weights
