"""GGUF's types keep the values that llama.cpp's own package gives them."""

import gguf
import numpy as np
import pytest
import torch

from llama_wizard.ggml_types import BY_NAME, ggml_type
from llama_wizard.memory import matrix_bytes
from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.cpu import layout
from llama_wizard.providers.reference.model.ggml_blocks import matrix_of
from llama_wizard.providers.reference.model.matrix import join_rows
from llama_wizard.providers.reference.model.weights import Linear
from support.ggml import FP16_PLACES, QUANTIZED_TYPES, random_blocks, random_ggml_matrix


def reference(name, blocks):
    return torch.tensor(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]))


def test_the_types_have_llama_cpps_numbers_and_sizes():
    for name, ours in BY_NAME.items():
        theirs = gguf.GGMLQuantizationType[name]
        assert ggml_type(theirs.value) is ours
        assert (ours.block_size, ours.block_bytes) == gguf.GGML_QUANT_SIZES[theirs]
    assert ggml_type(4) is None
    assert {name for name, each in BY_NAME.items() if each.scheme} == {*QUANTIZED_TYPES, "F32", "F16", "BF16"}


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
def test_values_are_kept_to_the_bit(name):
    blocks = random_blocks(name, 1100, 768)  # enough for several slices
    blocks.flags.writeable = False
    assert torch.equal(matrix_of(BY_NAME[name], blocks).dequantize(), reference(name, blocks))


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_floats_are_kept(name):
    values = np.random.default_rng(0).standard_normal((3, 40), np.float32)
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType[name]).view(np.uint8)
    assert torch.equal(matrix_of(BY_NAME[name], blocks).dequantize(), reference(name, blocks))


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
def test_packed_weights_take_the_planned_bytes(name):
    type, matrix = BY_NAME[name], random_ggml_matrix(name, 32, 512)
    planned = matrix_bytes(32, 512, type.scheme)
    for arrays in (layout.pack(matrix, "avx2"), torch_linear.pack(matrix, False)):
        assert sum(array.nbytes for array in arrays.values()) == planned
    assert type.is_widened == (planned > type.stored_bytes(32 * 512))
    assert type.is_widened == (name not in ("Q8_0", "Q4_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"))


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
def test_torch_multiplies_the_same_values(name):
    matrix = random_ggml_matrix(name, 5, 512)
    layer = Linear(matrix.scheme, 5, 512, torch_linear.pack(matrix, False), None)
    assert torch.equal(torch_linear.weight_only(torch.eye(512), layer, torch.float32).t(), matrix.dequantize())


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q4_K", "Q6_K"])
def test_rows_and_columns_are_cut_padded_and_joined_with_their_scales(name):
    matrix, rows = random_ggml_matrix(name, 6, 1024), torch.tensor([4, 0, 5])
    values = matrix.dequantize()
    joined = join_rows([matrix.take_rows(rows).pad_rows(2), matrix]).take_columns(range(256, 768))
    assert torch.equal(joined.dequantize(), torch.cat([values[rows], torch.zeros(2, 1024), values])[:, 256:768])


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
def test_a_scale_that_is_not_finite_is_refused(name):
    for place in FP16_PLACES[name] or [0]:
        blocks = random_blocks(name, 3, 256)
        blocks[2, place : place + 2] = 255
        with pytest.raises(ValueError, match="not a finite number"):
            matrix_of(BY_NAME[name], blocks)
