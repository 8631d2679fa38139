from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from support.cli import llama

FROZEN = Path(__file__).with_name("version-1.yaml")


@pytest.fixture(scope="module")
def validator():
    schema = llama("schema").json()
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def with_provider(**fields):
    return {"name": "demo", "environment": "current", "provider": {"model": "acme/tiny", **fields}}


def test_a_saved_file_is_valid(validator):
    assert list(validator.iter_errors(yaml.safe_load(FROZEN.read_text()))) == []


@pytest.mark.parametrize("quantization", ["auto", "none", "fp32", "bf16", "fp16", "fp8", "int8", "int4"])
def test_short_and_normalised_forms_are_valid(validator, quantization):
    short = with_provider(quantization=quantization)
    normalised = llama("validate", "-", "--json", stdin=yaml.safe_dump(short)).json()
    assert normalised["provider"]["quantization"]["type"] == quantization
    assert validator.is_valid(short) and validator.is_valid(normalised)


@pytest.mark.parametrize(
    "document",
    [
        {"name": "demo"},
        with_provider(quantization="fp9"),
        with_provider(quantization={"type": "int8", "group_size": 48}),
        with_provider(max_seq_len=-5),
        with_provider(max_batch_size=0),
        with_provider(max_length=1),
        {**with_provider(), "server": {"port": 70000}},
        {**with_provider(), "version": 2},
        {**with_provider(), "name": "../up"},
    ],
)
def test_the_schema_refuses_what_we_refuse(validator, document):
    llama("validate", "-", stdin=yaml.safe_dump(document), code=2)
    assert not validator.is_valid(document)
