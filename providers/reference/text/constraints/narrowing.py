"""Narrows a JSON Schema to what its author meant. Whatever fits the result fits the original too."""

from typing import Any

from llama_wizard.generation import Json, Tool
from llama_wizard.providers.reference.text.schemas import (
    DEFINITIONS,
    KEYWORDS_OF_TYPE,
    assertions,
    declared_types,
    rewritten,
)

# The formats that llguidance can enforce. Any other is only a note, as every format is by default in JSON Schema.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_NOTES = ("deprecated", "contentSchema", "$vocabulary", "$schema", "x-guidance")

_BRANCHING = {"allOf", "anyOf", "oneOf", "$ref"}
_ADDING_PROPERTIES = {"patternProperties", "minProperties"}
_DESCRIBING_PARTS = {"properties", "required", "additionalProperties", "items", "prefixItems", *_ADDING_PROPERTIES}


def _allows_anything(schema: object) -> bool:
    return schema is True or (isinstance(schema, dict) and not assertions(schema))


def _is_idle(keyword: str, schema: Json) -> bool:
    """Whether a keyword forbids nothing where it stands. Generators write many such, and llguidance refuses them."""
    value = schema[keyword]
    types = declared_types(schema)
    if types and any(keyword in keywords and kind not in types for kind, keywords in KEYWORDS_OF_TYPE.items()):
        return True
    match keyword:
        case "format":
            return value not in _FORMATS
        case "propertyNames":
            is_only_a_type = isinstance(value, dict) and assertions(value) == {"type"}
            return "string" in declared_types(value) if is_only_a_type else _allows_anything(value)
        case "unevaluatedProperties" | "unevaluatedItems":
            return _allows_anything(value)
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
        case "dependentRequired" | "dependentSchemas" | "dependencies":
            return isinstance(value, dict) and all(item == [] or _allows_anything(item) for item in value.values())
        case "if" | "then" | "else":
            return "if" not in schema or all(_allows_anything(schema.get(branch, True)) for branch in ("then", "else"))
        case "not":
            return value is False
    return keyword in _NOTES


def _without_idle_keywords(schema: Json) -> Json | bool:
    if _allows_anything(schema.get("not")):  # zod's way to write `false`
        return False
    return {keyword: value for keyword, value in schema.items() if not _is_idle(keyword, schema)}


def _joins(schema: Json) -> bool:
    """Whether it holds one value to several schemas at once. Each may then list only some of its properties."""
    branching = _BRANCHING & schema.keys()
    beside = len(branching) > 1 or bool(_DESCRIBING_PARTS & schema.keys())
    return bool(branching) and (beside or bool(branching & {"allOf", "oneOf"}))


def _joins_anywhere(value: object) -> bool:
    if isinstance(value, dict):
        return _joins(value) or any(map(_joins_anywhere, value.values()))
    return isinstance(value, list) and any(map(_joins_anywhere, value))


def _closed(schema: Any, tables: tuple[str, ...]) -> Any:
    if isinstance(schema, list):
        return [_closed(item, tables) for item in schema]
    if not isinstance(schema, dict) or _joins(schema):
        return schema
    schema = dict(schema)
    for key, value in schema.items():
        if key in ("items", "prefixItems", "anyOf", "additionalProperties"):
            schema[key] = _closed(value, tables)
        elif key in tables and isinstance(value, dict):
            schema[key] = {name: _closed(item, tables) for name, item in value.items()}
    if schema.get("properties") and _lists_all_it_needs(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _lists_all_it_needs(schema: Json) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)) or _ADDING_PROPERTIES & schema.keys():
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def narrowed(schema: Json) -> Json:
    """Drops idle keywords, and closes each object that lists its properties, since a model would invent others."""
    simple = rewritten(schema, _without_idle_keywords)
    schema = {"allOf": [False]} if simple is False else simple
    # A definition that is joined with another schema must stay open, and any definition might be.
    definitions = () if _joins_anywhere(schema) else DEFINITIONS
    result: Json = _closed(schema, ("properties", *definitions))
    return result


def arguments_schema(tool: Tool) -> Json:
    """A tool whose list of properties is empty takes no arguments."""
    schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
    takes_none = schema.get("properties") == {} and _lists_all_it_needs(schema) and not _joins(schema)
    return {"additionalProperties": False} | schema if takes_none else schema
