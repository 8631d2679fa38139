"""Closing a schema's objects, judged by what a validator then accepts."""

import pytest
from jsonschema import Draft202012Validator

from llama_wizard.generation import Tool
from llama_wizard.providers.reference.text.constraints.narrowing import arguments_schema, narrowed

A, B = ({"type": "object", "properties": {name: {"type": "integer"}}} for name in "ab")
TO_A = {"$ref": "#/$defs/a"}


def fits(value, schema):
    return Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize("inner", [A, TO_A, {"anyOf": [TO_A, {"type": "null"}]}, {"anyOf": [A, B]}])
def test_a_nested_object_gets_no_invented_properties(inner):
    schema = narrowed({"properties": {"x": inner}, "$defs": {"a": A}})
    assert fits({"x": {"a": 1}}, schema)
    assert not fits({"x": {"a": 1, "invented": 2}}, schema)


@pytest.mark.parametrize(
    "inner",
    [
        {"allOf": [TO_A, B]},
        TO_A | B,
        B | {"anyOf": [A]},
        A | {"required": ["b"]},
        A | {"minProperties": 2},
        A | {"additionalProperties": True},
    ],
)
def test_an_object_that_may_need_other_properties_keeps_them(inner):
    assert fits({"x": {"a": 1, "b": 2}}, narrowed({"properties": {"x": inner}, "$defs": {"a": A}}))


@pytest.mark.parametrize(
    ("parameters", "takes_any"),
    [
        (None, False),
        ({"type": "object", "properties": {}, "required": [], "title": "Now"}, False),
        ({"type": "object"}, True),
        ({"properties": {}, "additionalProperties": True}, True),
    ],
)
def test_a_tool_with_an_empty_list_of_arguments_gets_none(parameters, takes_any):
    schema = arguments_schema(Tool("now", parameters=parameters))
    assert fits({}, schema) and fits({"a": 1}, schema) == takes_any
