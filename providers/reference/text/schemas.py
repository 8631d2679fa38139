"""Narrows a JSON Schema to what its author meant. Whatever fits the result fits the original too."""

from typing import Any

from llama_wizard.generation import Json, Tool

_BRANCHING = {"allOf", "anyOf", "oneOf", "$ref"}
_ADDING_PROPERTIES = {"patternProperties", "minProperties"}
_DESCRIBING_PARTS = {"properties", "required", "additionalProperties", "items", "prefixItems", *_ADDING_PROPERTIES}


def _joins(schema: Json) -> bool:
    """Whether it holds one value to several schemas, none of which need list all of its properties."""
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


def closed(schema: Json) -> Json:
    """An object that lists its properties gets no others unless it asks for them: a model would invent some."""
    # A definition could be one side of a join, wherever that stands.
    definitions = () if _joins_anywhere(schema) else ("$defs", "definitions")
    result: Json = _closed(schema, ("properties", *definitions))
    return result


def arguments_schema(tool: Tool) -> Json:
    schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
    takes_none = schema.get("properties") == {} and _lists_all_it_needs(schema) and not _joins(schema)
    return {"additionalProperties": False} | schema if takes_none else schema
