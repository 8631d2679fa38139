"""How a model is cut, with no other process."""

import random
import shutil
from dataclasses import replace

import pytest
import torch

from llama_wizard.architecture import read_spec
from llama_wizard.errors import BadInputError
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.loading.slices import read_slice
from llama_wizard.providers.reference.model.shares import Share, possible_sizes
from llama_wizard.schemes import Scheme
from support.engine import FP8, QUANTIZED, SIXTEEN_BIT
from support.models import edit_tensors


def resized(spec, width, **heads):
    layer = spec.layers[0]
    return replace(
        spec, layers=(replace(layer, mixer=replace(layer.mixer, **heads), mlp=replace(layer.mlp, width=width)),)
    )


def test_the_ranks_of_any_model_hold_all_of_it_once_and_evenly(tiny_llama):
    generator, tiny = random.Random(0), read_spec(tiny_llama, "tiny")
    for _ in range(200):
        kv_heads, inner = generator.randint(1, 8), generator.randint(1, 2 ** generator.randint(3, 15))
        heads = kv_heads * generator.randint(1, 8)
        spec = resized(tiny, inner, heads=heads, kv_heads=kv_heads)
        size = generator.choice(possible_sizes(spec))
        shares = [Share(spec, rank, size) for rank in range(size)]
        parts = shares[0].inner
        assert [part.start for part in parts] + [inner] == [0] + [part.stop for part in parts]
        assert all(parts) and max(map(len, parts)) == len(parts[0]) <= max(1.05 * inner / size, inner // size + 1)
        # Each rank's queries must meet the KV heads that they meet in the whole model.
        met = [
            share.kv_heads[head * share.spec.attentions[0].kv_heads // share.spec.attentions[0].heads]
            for share in shares
            for head in range(share.spec.attentions[0].heads)
        ]
        assert met == [head * kv_heads // heads for head in range(heads)]


def test_a_wide_mlp_is_cut_between_blocks_of_scales(tiny_llama):
    qwen_72b = resized(read_spec(tiny_llama, "tiny"), 29568)
    assert all(part.start % 128 == 0 for part in Share(qwen_72b, 0, 8).inner)


@pytest.mark.parametrize("scheme", [*QUANTIZED, *SIXTEEN_BIT, Scheme("int8")], ids=str)
def test_a_slice_has_the_codes_and_scales_of_the_whole_matrix(tiny_llama, scheme):
    checkpoint = Checkpoint("tiny", tiny_llama)
    up, down = checkpoint.model.layers[0].linears["up"][0], checkpoint.model.layers[0].linears["down"][0]
    rows = torch.cat([torch.arange(290, 300), torch.arange(100, 120)])  # out of order, and inside two blocks
    ours, whole = read_slice(checkpoint, up, scheme, rows), checkpoint.matrix(up, scheme)
    assert torch.equal(ours.codes, whole.codes[rows]) and torch.equal(ours.dequantize(), whole.dequantize()[rows])

    whole = checkpoint.matrix(down, scheme)
    for columns in (range(128), range(128, 300)):
        ours = read_slice(checkpoint, down, scheme, columns)
        assert torch.equal(ours.codes, whole.codes[:, columns])
        assert torch.equal(ours.dequantize(), whole.dequantize()[:, columns])


def test_a_rank_reads_only_its_own_rows(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    weight = torch.ones(300, 144, dtype=torch.bfloat16)
    weight[150:] = torch.nan
    edit_tensors(folder, {"model.layers.0.mlp.gate_proj.weight": weight})
    checkpoint = Checkpoint("tiny", folder)
    gate = checkpoint.model.layers[0].linears["up"][0]
    assert read_slice(checkpoint, gate, FP8, torch.arange(150)).dequantize().allclose(torch.ones(150, 144))
    with pytest.raises(BadInputError, match=r"gate_proj\.weight holds NaN"):
        read_slice(checkpoint, gate, FP8, torch.arange(150, 300))
