import dataclasses

import pytest
import torch

from llama_wizard.ggml_types import BY_NAME
from llama_wizard.memory import matrix_bytes
from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.gpu import inputs, products, tiles
from llama_wizard.providers.reference.kernels.gpu.inputs import Deferred
from llama_wizard.providers.reference.kernels.torch_ops import ACTIVATIONS
from llama_wizard.providers.reference.model.matrix import DTYPES, Matrix
from llama_wizard.providers.reference.model.weights import Linear, Norm
from llama_wizard.schemes import DEFAULT_INT4, Scheme
from support.engine import FP8, QUANTIZED
from support.ggml import OWN_KERNEL_TYPES
from support.gpu import random_matrix

SCHEMES = [
    *QUANTIZED,
    Scheme("e4m3", "group", 16),
    Scheme("e5m2", "block"),
    Scheme("int8", "row"),
    Scheme("int8", "row", has_zeros=True),
    Scheme("int4", "group", 256, has_zeros=True),
    Scheme("int4", "group", 16, has_zeros=True),
    Scheme("e2m1", "group", 16),
    Scheme("fp16"),
]


def layer_of(matrix, card, bias=None):
    arrays = {name: array.contiguous().to(card.device) for name, array in torch_linear.pack(matrix, False).items()}
    return Linear(matrix.scheme, *matrix.codes.shape, arrays, bias)


def first_tiles(card, scheme, tokens):
    """One for each kernel, and one that decodes FP8 by its bits, as older cards must."""
    firsts = [choices[0] for choices in tiles.candidates(card.gpu, scheme, tokens)]
    return list(dict.fromkeys([*firsts, firsts[-1]._replace(fp8_type=False)]))


def assert_product(card, scheme, tile, tokens, rows, columns):
    uneven = torch.rand(rows, 1) * torch.linspace(0.1, 2, columns)  # so that a scale from the wrong place shows
    matrix = random_matrix(torch.randn(rows, columns) * uneven / columns**0.5, scheme)
    if scheme.has_zeros:
        matrix = dataclasses.replace(matrix, zeros=torch.randint(-8, 8, matrix.scales.shape, dtype=torch.int8))
    x = torch.randn(tokens, columns) * torch.logspace(0, 1, tokens)[:, None]
    x, bias, residual = (values.to(card.device) for values in (x, torch.randn(rows), torch.randn(tokens, rows)))
    layer = layer_of(matrix, card, bias)
    prepared = inputs.prepare(Deferred(x), products.input_format(scheme, tile), layer)
    expected = prepared.dequantize().double() @ matrix.dequantize().double().t().to(card.device) + bias + residual
    error = (products.multiply(prepared, layer, tile, residual) - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < 2e-3


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 21, 1101), (19, 70, 333), (67, 131, 300)])
def test_every_format_matches_float64_on_ragged_shapes(card, scheme, tokens, rows, columns):
    for tile in first_tiles(card, scheme, tokens):
        assert_product(card, scheme, tile, tokens, rows, columns)


@pytest.mark.parametrize("tokens", tiles.TOKEN_RANGES)
def test_every_tile_matches_float64_where_it_needs_no_mask(card, tokens):
    for choices in tiles.candidates(card.gpu, FP8, tokens):
        for tile in choices:
            assert_product(card, FP8, tile, tokens, 33, 2 * tile.columns)


def rivals_of(scheme, rows, columns, tokens, fp8_cores=False):
    choices = [tiles.Tile(16, 32, 64, 4, 4, fp8_cores, fp8_cores)]
    return products.with_rivals(choices, Linear(scheme, rows, columns, {}, None), tokens, processors=4)[:-1]


def test_the_fp8_library_competes_where_it_takes_the_same_weights(card):
    assert rivals_of(Scheme("e4m3", "block"), 32, 48, 67, True) == rivals_of(FP8, 33, 48, 67, True) == []
    if card.gpu.has_fp8_cores:
        assert_product(card, FP8, *rivals_of(FP8, 32, 48, 67, True), 67, 32, 48)


@pytest.mark.parametrize("scheme", SCHEMES[-8:], ids=str)
def test_the_16_bit_library_competes_for_many_tokens_in_any_format(card, scheme):
    assert len(rivals_of(scheme, 33, 48, 19)) == (not scheme.is_quantized)
    assert_product(card, scheme, *rivals_of(scheme, 19, 301, 64), 3, 19, 301)


@pytest.mark.parametrize(("scheme", "columns", "splits"), [(FP8, 300, 2), (DEFAULT_INT4, 601, 4)], ids=str)
def test_a_matrix_of_few_rows_is_split_by_columns(card, scheme, columns, splits):
    assert rivals_of(scheme, 4096, columns, 5) == rivals_of(scheme, 40, columns, 1) == []
    (tile,) = rivals_of(scheme, 40, columns, 5)
    assert tile.splits == splits
    assert_product(card, scheme, tile, 5, 40, columns)


@pytest.mark.parametrize(
    "scheme", [Scheme("int4", "row"), *(each for each in SCHEMES if each.format in ("int4", "e2m1"))], ids=str
)
def test_a_lone_token_reads_4_bit_codes_by_the_word(card, scheme):
    assert_product(card, scheme, *first_tiles(card, scheme, 1), 1, 11, 1096)


@pytest.mark.parametrize("name", OWN_KERNEL_TYPES)
def test_gguf_types_match_float64_in_tiles_wider_and_narrower_than_their_blocks(card, name):
    scheme = BY_NAME[name].scheme
    assert_product(card, scheme, *first_tiles(card, scheme, 1), 1, 5, 768)
    assert_product(card, scheme, tiles.Tile(16, 16, 128 if scheme.superblock else 32, 4, 2), 3, 5, 512)
    assert_product(card, scheme, *rivals_of(scheme, 5, 256, 64), 3, 5, 256)


def test_a_long_row_keeps_its_precision(card):
    assert_product(card, FP8, tiles.candidates(card.gpu, FP8, 64)[0][0], 64, 16, 14336)


def test_bf16_weights(card):
    # The interpreter can't multiply bf16 matrices, but a lone token is widened first.
    for tokens in (1, 19) if card.device.type == "cuda" and card.gpu.capability >= (8, 0) else (1,):
        assert_product(card, Scheme("bf16"), tiles.candidates(card.gpu, Scheme("bf16"), tokens)[0][0], tokens, 21, 333)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_every_finite_code_decodes_exactly(card, format):
    values = torch.arange(256, dtype=torch.uint8).view(DTYPES[format])
    values = values[values.float().isfinite()]
    layer = layer_of(Matrix(Scheme(format), values.view(torch.uint8)[:, None], torch.ones(len(values), 1)), card)
    ones = inputs.prepare(Deferred(torch.ones(5, 1, device=card.device)), "fp16")
    for tile in first_tiles(card, layer.scheme, 5):
        assert products.multiply(ones, layer, tile)[-1].tolist() == values.float().tolist()


def test_every_e2m1_code_decodes_exactly_and_its_scales_take_the_planned_bytes(card):
    scheme, sizes = Scheme("e2m1", "group", 32), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    codes = torch.nn.functional.pad(torch.arange(16, dtype=torch.int8).diag(), (0, 16))
    layer = layer_of(Matrix(scheme, codes, torch.full((16, 1), 0.25)), card)
    assert sum(array.nbytes for array in layer.arrays.values()) == matrix_bytes(16, 32, scheme)
    fours, expected = torch.full((5, 32), 4.0, device=card.device), sizes + [-size for size in sizes]
    (tile,) = first_tiles(card, scheme, 5)
    assert products.multiply(inputs.prepare(Deferred(fours), "fp16"), layer, tile)[-1].tolist() == expected
    assert torch_linear.weight_only(fours, layer, torch.float32)[-1].tolist() == expected


def test_activations_round_to_e4m3_as_torch_does(card):
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    sizes = torch.cat([exact, ties, ties * 1.001, ties * 0.999, torch.tensor([464, 1e9, 1e-9])])
    x, static = torch.stack([sizes, -sizes]), Linear(FP8, 0, 0, {}, None, input_scale=1.0)
    codes = inputs.prepare(Deferred(x.to(card.device)), "e4m3", static).codes
    assert torch.equal(codes.cpu(), x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize(
    ("settings", "scales"),
    [({}, [1e-30, 2, 1e6]), ({"input_scale": 0.5}, [0.5] * 3), ({"input_ceiling": 1344.0}, [1e-30, 2, 3])],
)
def test_a_token_takes_its_own_scale_or_the_checkpoints(card, settings, scales):
    x = (torch.tensor([[0.0], [896], [448e6]]) * torch.linspace(-1, 0.5, 9)).to(card.device)
    layer = Linear(FP8, 0, 0, {}, None, **settings)
    for prepared in (inputs.prepare(Deferred(x), "e4m3", layer), inputs.prepare_in_torch(x, "e4m3", layer)):
        assert prepared.scales.tolist() == pytest.approx(scales, rel=1e-5, abs=0)
        assert not prepared.dequantize()[0].any()


@pytest.mark.parametrize("operation", ["rms", "layer", "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "identity"])
def test_norms_and_activations_match_torch_beyond_the_range_of_fp16(card, operation):
    x, weight, bias = (torch.randn(shape, device=card.device) for shape in [(3, 150), 150, 150])
    x[2] *= 1e5
    if operation == "rms":
        cases = [(Deferred(x, "rms", Norm(weight, None, 1e-5)), torch.nn.functional.rms_norm(x, [150], weight, 1e-5))]
    elif operation == "layer":
        cases = [
            (Deferred(x, "layer", Norm(weight, bias, 1e-5)), torch.nn.functional.layer_norm(x, [150], weight, bias))
        ]
    else:
        activated = ACTIVATIONS[operation](x)
        cases = [
            (Deferred(x, operation), activated),
            (Deferred(x, operation, gated=True), activated[:, :75] * x[:, 75:]),
        ]
    for rows, expected in cases:
        torch.testing.assert_close(inputs.prepare(rows, "fp32").codes, expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(inputs.prepare(rows, "fp16").dequantize(), expected, rtol=1e-3, atol=1e-5)
