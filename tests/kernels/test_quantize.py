import pytest
import torch

from llama_wizard import memory
from llama_wizard.providers.reference.kernels.cpu import layout
from llama_wizard.providers.reference.model.matrix import join_rows, quantize
from llama_wizard.providers.reference.quantizer.error_feedback import (
    column_importance,
    plan_feedback,
    round_with_feedback,
)
from llama_wizard.schemes import DEFAULT_INT4, DEFAULT_INT8, Scheme, scheme_for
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


def test_zero_points_and_the_search_beat_rounding_over_the_whole_range():
    weight = torch.randn(200, 10, 64) + torch.randn(200, 10, 1) / 2
    low, step = weight.amin(2, keepdim=True), (weight.amax(2, keepdim=True) - weight.amin(2, keepdim=True)) / 15
    zeros = (-low / step).round()
    plain = (((weight / step).round() + zeros).clamp(0, 15) - zeros) * step
    searched = quantize(weight.flatten(1), DEFAULT_INT4)
    assert (searched.dequantize() - weight.flatten(1)).norm() < 0.97 * (plain - weight).norm()
    assert searched.zeros.min() >= -8 and searched.zeros.max() <= 7, "files hold them in four bits"


def test_the_column_of_a_giant_weight_is_rounded_with_more_care_in_every_row():
    weight = torch.randn(2000, 128)
    weight[0, 70] = 70
    errors = (quantize(weight, DEFAULT_INT4).dequantize() - weight)[1:].square().mean(0)
    assert errors[70] < 0.5 * errors[:64].mean()


def test_only_the_default_int4_spends_more_bits_on_some_matrices():
    roles = ("qkv", "value", "output", "up", "down")
    wide = [(role, at) for role in roles for at in range(24) if scheme_for(DEFAULT_INT4, role, at, 24) == DEFAULT_INT8]
    assert wide == [*(("value", at) for at in range(24)), ("down", 22), ("down", 23)]
    for explicit in (FP8, Scheme("int4", "group", 32), Scheme("int4", "group", 64)):
        assert scheme_for(explicit, "value", 23, 24) == explicit


@pytest.mark.parametrize("scheme", [DEFAULT_INT4, Scheme("int4", "group", 32), Scheme("int8")], ids=str)
def test_error_feedback_lowers_the_error_on_inputs_that_it_never_saw(scheme):
    mixing = torch.randn(200, 200) * 0.97 ** torch.arange(200)[:, None]
    seen, unseen = torch.randn(2, 1000, 200) @ mixing
    weight = torch.randn(48, 200)
    plain = quantize(weight, scheme)
    better = round_with_feedback(weight, plain, plan_feedback(seen.t() @ seen))
    errors = [(unseen @ (matrix.dequantize() - weight).t()).norm() for matrix in (plain, better)]
    assert errors[1] < 0.65 * errors[0]


def test_the_search_for_scales_favours_the_columns_whose_inputs_were_large():
    sizes = torch.where(torch.arange(200) % 40 == 7, 30, 1)
    seen, unseen = torch.randn(2, 1000, 200) * sizes
    weight = torch.randn(48, 200)
    errors = [
        (unseen @ (quantize(weight, DEFAULT_INT4, measured_importance=importance).dequantize() - weight).t()).norm()
        for importance in (None, torch.ones(200), column_importance(seen.t() @ seen))
    ]
    assert errors[2] < 0.6 * min(errors[:2])


@pytest.mark.parametrize("moments", [torch.zeros(70, 70), torch.eye(70), -torch.ones(70, 70) * 1e9])
def test_error_feedback_is_plain_rounding_when_the_inputs_say_nothing(moments):
    weight = torch.randn(5, 70)
    plain = quantize(weight, DEFAULT_INT4)
    if moments.min() < 0:
        moments = moments.fill_diagonal_(1)  # no inputs give this, and it has no Cholesky factor
    assert torch.equal(round_with_feedback(weight, plain, plan_feedback(moments)).codes, plain.codes)
