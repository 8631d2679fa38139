import pytest
import torch

from llama_wizard import memory
from llama_wizard.providers.reference.kernels.cpu import layout
from llama_wizard.providers.reference.model.matrix import join_rows, quantize
from llama_wizard.schemes import Scheme
from support.engine import FP8, QUANTIZED, SIXTEEN_BIT

RELATIVE_ERRORS = {"e4m3": 0.028, "e5m2": 0.055, "int8": 0.0065, "int4": 0.09}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("scheme", QUANTIZED, ids=str)
def test_the_error_is_that_of_the_format(scheme):
    weight = torch.randn(700, 1001) * 0.02
    assert (quantize(weight, scheme).dequantize() - weight).norm() < RELATIVE_ERRORS[scheme.format] * weight.norm()


@pytest.mark.parametrize("scheme", QUANTIZED, ids=str)
def test_zero_tiny_and_huge_rows_stay_finite(scheme):
    weight = torch.randn(256, 200)
    weight[:128], weight[200], weight[201, 5] = 0, 1e-38, 60000
    restored = quantize(weight, scheme).dequantize()
    assert restored.isfinite().all()
    assert not restored[:128].any()
    assert restored[201, 5] == pytest.approx(60000, rel=0.07)
    assert not quantize(torch.zeros(3, 5), scheme).dequantize().any()


@pytest.mark.parametrize(("granularity", "distinct"), [("tensor", 1), ("block", 3 * 9), ("row", 300)])
def test_each_granularity_has_its_number_of_scales(granularity, distinct):
    assert len(quantize(torch.randn(300, 1100), Scheme("e4m3", granularity)).scales.unique()) == distinct


def test_joined_parts_keep_their_own_scales():
    parts = [quantize(torch.randn(40, 64) * size, Scheme("e4m3", "tensor")) for size in (1, 1000)]
    assert torch.equal(join_rows(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))


@pytest.mark.parametrize("scheme", [*QUANTIZED, *SIXTEEN_BIT], ids=str)
def test_the_reported_size_is_what_is_packed(scheme):
    packed = layout.pack(quantize(torch.randn(96, 256), scheme), "avx2")
    assert sum(array.nbytes for array in packed.values()) == memory.matrix_bytes(96, 256, scheme)


def test_fp8_is_a_byte_for_each_weight_and_a_scale_for_each_row():
    assert memory.matrix_bytes(96, 256, FP8) == 96 * (256 + 4)
