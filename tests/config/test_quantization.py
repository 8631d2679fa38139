import itertools
import random

import pytest

from llama_wizard.distributions.file.answers import from_answers
from llama_wizard.providers.coercion import ConfigError
from llama_wizard.providers.quantization import Fp8Quantization, shortest_name
from llama_wizard.schemes import GROUP_SIZES, Scheme


def read(value):
    return from_answers({"model": "acme/tiny", "quantization": value}).provider.quantization


@pytest.mark.parametrize(
    "value", ["fp8", " FP8 ", "fp8_mixed", "FP8-Mixed", "{type: fp8}", {"type": "fp8"}, {"Type": "FP8"}]
)
def test_fp8_is_one_typed_value(value):
    assert read(value) == Fp8Quantization(format="e4m3", granularity="row")


@pytest.mark.parametrize(
    ("value", "scheme"),
    [
        (None, Scheme("e4m3", "row")),
        ("auto", Scheme("e4m3", "row")),
        ("e4m3_e4m3_f16", Scheme("e4m3", "tensor")),
        ("fp8_block", Scheme("e4m3", "block")),
        ("e5m2", Scheme("e5m2", "row")),
        ({"type": "fp8", "granularity": "per-tensor", "format": "E5M2"}, Scheme("e5m2", "tensor")),
        ("int8", Scheme("int8", "group", 64)),
        ("{type: int4_mixed, group-size: 128}", Scheme("int4", "group", 128)),
        ("bfloat16", Scheme("bf16")),
        ("fp16", Scheme("fp16")),
        ("fp32", Scheme("fp32")),
        ("none", None),
        (False, None),
    ],
)
def test_each_name_means_its_scheme(value, scheme):
    assert read(value).scheme() == scheme


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("fp9", "Did you mean 'fp8'?"),
        ("e4m3_e4m3_fp16", "Did you mean 'e4m3_e4m3_f16'?"),
        (True, "is not a quantization"),
        ({"format": "e4m3"}, "This needs a `type`"),
        ({"type": "fp8", "granularity": "blok"}, "Did you mean 'block'?"),
        ({"type": "fp8", "granularty": "row"}, "Did you mean 'granularity'?"),
        ({"type": "int8", "group_size": 48}, "Choose from: 32, 64, 128, 256"),
        ({"type": "bf16", "group_size": 32}, "group_size: Unknown key"),
        ("{type: fp8", "is not a valid mapping"),
    ],
)
def test_a_bad_value_names_its_cause(value, message):
    with pytest.raises(ConfigError) as caught:
        read(value)
    assert str(caught.value).startswith("quantization") and message in str(caught.value)


def test_what_we_print_can_be_typed_again():
    fp8 = itertools.product(("e4m3", "e5m2"), ("row", "tensor", "block"))
    values = [{"type": "fp8", "format": format, "granularity": granularity} for format, granularity in fp8]
    values += [{"type": kind, "group_size": size} for kind in ("int8", "int4") for size in GROUP_SIZES]
    for value in values:
        assert read(shortest_name(read(value))).model_dump() == value


def test_random_text_is_a_typed_value_or_a_clean_refusal():
    rng, accepted = random.Random(0), set()
    pieces = ["{type: ", "{", "}", "[", "]", ": ", ", ", "fp8", "int4", "format", "*a", "&a ", "!!", "? ", "\0", "'"]
    for _ in range(2000):
        try:
            accepted.add(read("".join(rng.choices(pieces, k=rng.randint(1, 5)))).type)
        except ConfigError as error:
            assert error.faults[0].location[0] == "quantization"
    assert accepted == {"fp8", "int4"}
