"""Every instruction set's matrix product, against float64."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.cpu import layout, library
from llama_wizard.providers.reference.kernels.cpu.program import Program, Value, matmul
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.decoder import Linear
from llama_wizard.providers.reference.model.matrix import DTYPES, Matrix, quantize
from llama_wizard.schemes import Scheme
from support.engine import FP8, QUANTIZED, SIXTEEN_BIT

SCHEMES = [*QUANTIZED, Scheme("int8", "group", 256), Scheme("int4", "group", 128), *SIXTEEN_BIT]


def multiply(isa, matrix, x, bias=None, threads=2):
    rows, columns = matrix.codes.shape
    layer = Linear(matrix.scheme, rows, columns, layout.pack(matrix, isa), bias)
    program = Program([matmul(Value(columns), layer)], len(x) + 1)
    program.input[: len(x)] = x.numpy()
    program.output.fill(7)
    program.run(isa, threads, Batch([Span([0] * len(x), 0, list(range(len(x))), 0)]))
    assert (program.output[len(x)] == 7).all(), "wrote past the last row"
    return torch.tensor(program.output[: len(x)])


def inputs(tokens, columns):
    """Exact in bf16, to which one instruction set rounds them."""
    return torch.randn(tokens, columns).bfloat16().float()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_odd_shapes_match_float64(isa, scheme):
    for tokens, rows, columns in [(1, 1, 1), (1, 97, 531), (2, 33, 255), (7, 31, 257), (13, 130, 70), (29, 65, 777)]:
        matrix = quantize(torch.randn(rows, columns) * torch.rand(rows, 1), scheme)
        x, bias, weights = inputs(tokens, columns), torch.randn(rows), matrix.dequantize().double()
        error = multiply(isa, matrix, x, bias) - (x.double() @ weights.t() + bias)
        assert (error.abs() <= 1e-6 * (x.double().abs() @ weights.abs().t() + bias.abs())).all()


@pytest.mark.parametrize(("format", "group"), [("int4", 16), ("int4", 128), ("int8", 32), ("int8", 0)])
def test_zero_points_and_a_column_order(isa, format, group):
    scheme, limit = Scheme(format, "group" if group else "row", group, has_zeros=True), 8 if format == "int4" else 128
    for tokens, rows, columns in [(1, 33, 40), (29, 65, 777)]:
        groups = torch.arange(columns) // scheme.columns_per_scale(columns)
        grid = (rows, int(groups[-1]) + 1)
        codes, zeros = (torch.randint(-limit, limit, shape, dtype=torch.int8) for shape in ((rows, columns), grid))
        scales = (torch.randn(grid) * 10.0 ** torch.randint(-7, 0, grid)).half()
        matrix, x = Matrix(scheme, codes, scales, zeros, torch.randperm(columns).int()), inputs(tokens, columns)
        weights = (codes.double() - zeros[:, groups]) * scales[:, groups]
        expected = x.double()[:, matrix.column_order] @ weights.t()
        layer = Linear(scheme, rows, columns, torch_linear.pack(matrix, False), None)
        ours = multiply(isa, matrix, x)
        for result in (ours, torch_linear.weight_only(x, layer, torch.float32), x @ matrix.dequantize().t()):
            assert (result - expected).abs().max() < 1e-5 * expected.abs().max()
        assert torch.equal(multiply(isa, matrix, x[:1]), ours[:1])


@pytest.mark.parametrize(("format", "finite"), [("e4m3", 254), ("e5m2", 248), ("int8", 256), ("int4", 16)])
@pytest.mark.parametrize("tokens", [1, 16])
def test_every_finite_code_is_decoded_exactly(isa, format, finite, tokens):
    if format in DTYPES:
        scheme, codes = Scheme(format), torch.arange(256, dtype=torch.uint8)
        codes = codes[codes.view(DTYPES[format]).double().isfinite()]
    else:
        scheme, codes = Scheme(format, "group", 32), torch.arange(-finite // 2, finite // 2, dtype=torch.int8)
    assert len(codes) == finite
    codes = torch.stack([codes.roll(column) for column in range(16)], dim=1)
    values = (codes.view(DTYPES[format]) if scheme.is_fp8 else codes).double()
    matrix = Matrix(scheme, codes, torch.ones(finite, 1, dtype=torch.float32 if scheme.is_fp8 else torch.float16))
    assert torch.equal(matrix.dequantize().double(), values)
    for first in range(0, max(tokens, 4), tokens):
        x = torch.eye(16)[first : first + tokens]
        assert torch.equal(multiply(isa, matrix, x).double(), values.t()[first : first + tokens])


@pytest.mark.parametrize("scheme", [FP8, *QUANTIZED[-2:], *SIXTEEN_BIT], ids=str)
def test_a_row_is_the_same_to_the_bit_in_any_batch(isa, scheme):
    matrix, x = quantize(torch.randn(100, 600), scheme), torch.randn(27, 600)
    together = multiply(isa, matrix, x)
    for tokens in range(1, 15):
        assert torch.equal(multiply(isa, matrix, x[:tokens], threads=1 + tokens % 3), together[:tokens])


def test_the_pool_serves_many_callers_with_more_threads_than_cores():
    isa, matrix, x = library.supported_isas()[0], quantize(torch.randn(2000, 64), FP8), inputs(3, 64)
    expected = multiply(isa, matrix, x, threads=1)
    with ThreadPoolExecutor(4) as callers:
        results = callers.map(lambda turn: multiply(isa, matrix, x, threads=1 + turn % 9), range(200))
        assert all(torch.equal(result, expected) for result in results)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_pool_works_after_a_fork():
    data = torch.randint(0, 255, (5_000_000,), dtype=torch.uint8)
    expected = library.checksum(data.data_ptr(), len(data), 3)
    if not (child := os.fork()):
        os._exit(library.checksum(data.data_ptr(), len(data), 3) != expected)
    assert os.waitpid(child, 0)[1] == 0


def test_the_checksum_sees_any_bit_but_not_the_thread_count():
    data = torch.randint(0, 255, (3 * 2**20 + 13,), dtype=torch.uint8)
    original = library.checksum(data.data_ptr(), len(data), 1)
    assert library.checksum(data.data_ptr(), len(data), 4) == original
    for position in (0, 63, 2**20, 2**21 + 7, len(data) - 1):
        data[position] ^= 128
        assert library.checksum(data.data_ptr(), len(data), 2) != original
        data[position] ^= 128
