"""Every instruction set's matrix product, against float64."""

import itertools
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from llama_wizard.ggml_types import BY_NAME
from llama_wizard.providers.reference.kernels import torch_linear
from llama_wizard.providers.reference.kernels.cpu import layout, library, matrices
from llama_wizard.providers.reference.kernels.cpu.program import Program, Value, matmul
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.matrix import DTYPES, Matrix, join_rows, quantize
from llama_wizard.providers.reference.model.weights import Linear
from llama_wizard.schemes import DEFAULT_INT4, DEFAULT_INT8, Scheme
from support import emulator
from support.engine import FP8, QUANTIZED, SIXTEEN_BIT
from support.ggml import OWN_KERNEL_TYPES, random_ggml_matrix

E2M1 = Scheme("e2m1", "group", 32)
SCHEMES = [*QUANTIZED, Scheme("int8", "group", 256), Scheme("int4", "group", 128), E2M1, *SIXTEEN_BIT]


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
    return torch.randn(tokens, columns) * 10.0 ** torch.randint(-3, 3, (tokens, 1))


def random_matrix(rows, columns, scheme):
    if scheme.superblock:
        return random_ggml_matrix(str(scheme), rows, columns)
    if scheme.format != "e2m1":
        return quantize(torch.randn(rows, columns) * torch.rand(rows, 1), scheme)
    scales = 2.0 ** torch.randint(-3, 3, (rows, -(-columns // scheme.group_size)))
    return Matrix(scheme, torch.randint(0, 16, (rows, columns), dtype=torch.int8), scales)


def rounding(isa, scheme):
    """The most by which a kernel may miss, over the norms of a row of inputs and a row of weights."""
    kernel = matrices.kernel_name(isa, scheme)
    if kernel == "avx512-bf16" or (kernel == "amx" and (scheme.is_fp8 or not scheme.is_quantized)):
        return 4e-3
    if kernel in ("neon", "portable") or not scheme.is_quantized:
        return 1e-6
    if scheme.superblock:
        return 3e-3
    return {"int4": 6e-3, "e2m1": 6e-3, "int8": 3e-4}.get(scheme.format, 1e-3)


def assert_close(result, x, weights, tolerance):
    x, weights = x.double(), weights.double()
    assert ((result - x @ weights.t()).abs() <= tolerance * x.norm(dim=1)[:, None] * weights.norm(dim=1)).all()


@pytest.fixture
def isa(any_isa):
    return any_isa


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def skip_repeats(isa, scheme):
    if matrices.kernel_name(isa, scheme) != isa:
        pytest.skip(f"{matrices.kernel_name(isa, scheme)} multiplies these")


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_odd_shapes_match_float64(isa, scheme):
    shapes = [(1, 1, 1), (1, 97, 531), (2, 33, 255), (7, 31, 257), (13, 130, 70), (29, 33, 777)]
    for tokens, rows, columns in shapes if matrices.kernel_name(isa, scheme) == isa else shapes[3:4]:
        matrix, x = random_matrix(rows, columns, scheme), inputs(tokens, columns)
        assert_close(multiply(isa, matrix, x), x, matrix.dequantize(), rounding(isa, scheme))


def test_the_bias_is_added():
    matrix, bias = random_matrix(45, 70, FP8), torch.randn(45)
    assert torch.equal(multiply(library.choose_isa(), matrix, torch.zeros(2, 70), bias), bias.expand(2, 45))


@pytest.mark.parametrize(("format", "group"), [("int4", 16), ("int4", 128), ("int4", 0), ("int8", 32), ("int8", 0)])
def test_zero_points_and_a_column_order(isa, format, group):
    scheme, limit = Scheme(format, "group" if group else "row", group, has_zeros=True), 8 if format == "int4" else 128
    skip_repeats(isa, scheme)
    for tokens, rows, columns in [(2, 33, 90), (25, 65, 777)]:
        groups = torch.arange(columns) // scheme.columns_per_scale(columns)
        grid = (rows, int(groups[-1]) + 1)
        codes, zeros = (torch.randint(-limit, limit, shape, dtype=torch.int8) for shape in ((rows, columns), grid))
        scales = (torch.randn(grid) * 10.0 ** torch.randint(-7, 0, grid)).half()
        matrix, x = Matrix(scheme, codes, scales, zeros, torch.randperm(columns).int()), inputs(tokens, columns)
        weights, ordered = (codes.double() - zeros[:, groups]) * scales[:, groups], x[:, matrix.column_order]
        layer = Linear(scheme, rows, columns, torch_linear.pack(matrix, False), None)
        for result in (torch_linear.weight_only(x, layer, torch.float32), x @ matrix.dequantize().t()):
            assert_close(result, ordered, weights, 1e-6)
        ours = multiply(isa, matrix, x)
        assert_close(ours, ordered, weights, rounding(isa, scheme))
        assert torch.equal(multiply(isa, matrix, x[:1]), ours[:1])


@pytest.mark.parametrize(
    ("format", "finite"), [("e4m3", 254), ("e5m2", 248), ("int8", 256), ("int4", 16), ("e2m1", 16)]
)
def test_every_finite_code_is_decoded_exactly(isa, format, finite):
    if format in DTYPES:
        scheme, codes = Scheme(format), torch.arange(256, dtype=torch.uint8)
        codes = codes[codes.view(DTYPES[format]).double().isfinite()]
        values = codes.view(DTYPES[format]).double()
    elif format == "e2m1":
        scheme, codes = Scheme(format, "group", 16), torch.arange(16, dtype=torch.int8)
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
    else:
        scheme, codes = Scheme(format, "group", 32), torch.arange(-finite // 2, finite // 2, dtype=torch.int8)
        values = codes.double()
    assert len(codes) == finite
    skip_repeats(isa, scheme)
    # A row holds codes of about one size, and each code stands in every column.
    neighbours = (torch.arange(finite)[:, None] + torch.arange(8)) % finite
    codes, values = (each[values.abs().argsort()][neighbours][: finite - 7] for each in (codes, values))
    scales = torch.ones(len(codes), 1, dtype=torch.float16 if format.startswith("int") else torch.float32)
    matrix = Matrix(scheme, codes, scales)
    assert torch.equal(matrix.dequantize().double(), values)
    for tokens in (1, 4, 24):
        x = torch.eye(8).repeat(3, 1)[-tokens:]
        torch.testing.assert_close(multiply(isa, matrix, x).double(), x.double() @ values.t(), rtol=3e-7, atol=0)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_fp8_beside_a_far_larger_weight_is_rounded_by_a_2048th_of_that_at_most(isa, format):
    skip_repeats(isa, Scheme(format))
    largest = torch.arange(120, dtype=torch.uint8)[:, None]
    codes = torch.minimum(torch.arange(0, 120, 3, dtype=torch.uint8), largest) | (largest % 2 * 128)
    matrix = Matrix(Scheme(format), codes, torch.ones(120, 1))
    error = multiply(isa, matrix, torch.eye(40)).t() - matrix.dequantize()
    assert (error.abs() <= matrix.dequantize().abs().amax(1, keepdim=True) / 2047).all()


@pytest.mark.parametrize(
    ("scheme", "code"),
    [(FP8, 0x7E), (FP8, 0xF7), (Scheme("int8"), -128), (Scheme("int4"), -8), (Scheme("int4"), 7), (E2M1, 7)],
    ids=str,
)
def test_the_largest_sums_do_not_overflow(isa, scheme, code):
    skip_repeats(isa, scheme)
    codes = torch.full((3, 512), code, dtype=torch.uint8 if scheme.is_fp8 else torch.int8)
    scales = torch.ones(3, 512 // scheme.columns_per_scale(512))
    matrix = Matrix(scheme, codes, scales.half() if scheme.format.startswith("int") else scales)
    x = torch.tensor([[1.0], [-1.0], [2.0**70], [2.0**-70], [0]]).expand(5, 512)
    for batch in (x, x.repeat(5, 1)):
        expected = batch @ matrix.dequantize().t()
        torch.testing.assert_close(multiply(isa, matrix, batch), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("scheme", [FP8, DEFAULT_INT8], ids=str)
def test_an_outlier_leaves_the_other_inputs_their_precision(isa, scheme):
    skip_repeats(isa, scheme)
    weight, x = torch.randn(40, 256), torch.randn(3, 256)
    weight[:, 5], x[:, 5] = 0, 300
    matrix = quantize(weight, scheme)
    expected = x @ matrix.dequantize().t()
    assert (multiply(isa, matrix, x) - expected).norm() < 0.004 * expected.norm()


@pytest.mark.parametrize("scheme", [FP8, DEFAULT_INT8, DEFAULT_INT4, BY_NAME["Q4_K"].scheme], ids=str)
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(isa, scheme):
    skip_repeats(isa, scheme)
    columns = 512 if scheme.superblock else 300
    x = torch.randn(3, columns)
    x[0, 7], x[2, 290] = torch.nan, torch.inf
    finite = multiply(isa, random_matrix(40, columns, scheme), x).isfinite()
    assert finite.sum(1).tolist() == [0, 40, 0]


@pytest.mark.parametrize("scheme", [FP8, DEFAULT_INT8, DEFAULT_INT4, E2M1, *SIXTEEN_BIT], ids=str)
def test_a_row_is_the_same_to_the_bit_in_any_batch(isa, scheme):
    skip_repeats(isa, scheme)
    matrix, x = random_matrix(40, 300, scheme), inputs(41, 300)
    together = multiply(isa, matrix, x)
    for tokens in (*range(1, 15), 17, 24):
        assert torch.equal(multiply(isa, matrix, x[-tokens:], threads=1 + tokens % 3), together[-tokens:])


@pytest.mark.parametrize("name", OWN_KERNEL_TYPES)
def test_gguf_types_match_float64_and_are_the_same_to_the_bit_in_any_batch(isa, name):
    matrix, x = random_ggml_matrix(name, 40, 512), inputs(37, 512)
    matrix = replace(matrix, column_order=torch.randperm(512).int())
    skip_repeats(isa, matrix.scheme)
    together = multiply(isa, matrix, x)
    assert_close(together, x, matrix.dequantize(), rounding(isa, matrix.scheme))
    for tokens in range(1, 18) if name == "Q4_K" and not isa.startswith("neon") else (1,):
        assert torch.equal(multiply(isa, matrix, x[-tokens:]), together[-tokens:])


@pytest.mark.parametrize("name", [name for name in OWN_KERNEL_TYPES if BY_NAME[name].scheme.superblock])
def test_superblocks_sum_whole_inputs_exactly_even_at_their_extremes(isa, name):
    matrix = random_ggml_matrix(name, 32, 256)
    skip_repeats(isa, matrix.scheme)
    superblock = matrix.scheme.superblock
    matrix.codes[:2], matrix.codes[2:4] = 0, 2**superblock.bits - 1
    matrix.factors[0:4:2], matrix.factors[1:4:2] = 0, 2**superblock.factor_bits - 1
    x = torch.randint(-60, 61, (19, 256)).float()
    x[:, 0], x[0], x[1], x[2] = 127, 127, -127, 0
    for rows in (x[:1], x[:4], x):
        assert_close(multiply(isa, matrix, rows), rows, matrix.dequantize(), 1e-5)


@pytest.mark.parametrize("scheme", [FP8, DEFAULT_INT8, DEFAULT_INT4], ids=str)
def test_a_long_batch_takes_several_panels_at_a_time_to_the_same_bits(scheme):
    isa, matrix, x = library.supported_isas()[0], random_matrix(1099, 1100, scheme), inputs(130, 1100)
    bias = torch.randn(1099)
    assert torch.equal(multiply(isa, matrix, x, bias, threads=1)[-3:], multiply(isa, matrix, x[-3:], bias))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the other tests run this processor's optimized build")
def test_the_optimized_arm_build_agrees_too(tmp_path, monkeypatch):
    emulator.install_arm(monkeypatch, emulator.build_for_arm(tmp_path, ["-O3"]))
    for name in emulator.PROCESSORS:
        for scheme in (FP8, DEFAULT_INT8, DEFAULT_INT4, E2M1):
            matrix, x = random_matrix(40, 300, scheme), inputs(15, 300)
            assert_close(multiply(name, matrix, x), x, matrix.dequantize(), rounding(name, scheme))
        for type, tokens in itertools.product(("Q4_K", "Q6_K"), (1, 15)):
            matrix, x = random_ggml_matrix(type, 40, 512), inputs(tokens, 512)
            assert_close(multiply(name, matrix, x), x, matrix.dequantize(), rounding(name, matrix.scheme))


@pytest.mark.parametrize("scheme", [FP8, DEFAULT_INT4], ids=str)
def test_packed_panels_can_be_joined_end_to_end(scheme):
    parts = [random_matrix(rows, 100, scheme) for rows in (64, 40)]
    first, second, whole = (layout.pack(matrix, "avx2") for matrix in (*parts, join_rows(parts)))
    assert all(torch.equal(torch.cat([first[name], second[name]]), array) for name, array in whole.items())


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
