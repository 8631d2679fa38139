"""Reads a JSON Schema: its subschemas, its references and the kinds of value that it allows."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from llama_wizard.generation import Json

# Keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
_HOLD_SCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
DEFINITIONS = ("$defs", "definitions")
_NAME_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", *DEFINITIONS}

KEYWORDS_OF_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
    },
}
_ASSERTIONS = {"type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef"}.union(
    _HOLD_SCHEMAS, *KEYWORDS_OF_TYPE.values()
)
_TYPE_NAMES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def type_of(value: object) -> str:
    """A value's JSON type. Integers count as numbers."""
    return _TYPE_NAMES.get(type(value), "null")


def assertions(schema: Json) -> set[str]:
    """The keywords of a schema that can forbid a value, unlike `description`, say."""
    return _ASSERTIONS & schema.keys()


def declared_types(schema: Json) -> set[str]:
    """What `type` allows, with integers counted as numbers. Empty if it is absent."""
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    return {"number" if name == "integer" else name for name in names if isinstance(name, str)}


def listed_values(schema: Json) -> list[Any] | None:
    """The values of `const` or `enum`."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def subschemas(schema: Json) -> Iterator[Json]:
    """Those that apply to the value or its parts, one level down. Definitions apply only where they are referred to."""
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict))
        elif key in _NAME_SCHEMAS and key not in DEFINITIONS and isinstance(value, dict):
            yield from (item for item in value.values() if isinstance(item, dict))


def rewritten(schema: Any, rewrite: Callable[[Json], Any]) -> Any:
    """A copy in which `rewrite` has replaced every subschema, the innermost first."""
    if isinstance(schema, list):
        return [rewritten(item, rewrite) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            copy[key] = rewritten(value, rewrite)
        elif key in _NAME_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: rewritten(item, rewrite) for name, item in value.items()}
    return rewrite(copy)


def referred_to(schema: Json, root: Json) -> Json | None:
    """The target of a `$ref` that is a JSON Pointer into `root`."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target if isinstance(target, dict) else None


def alternatives(schema: Any, root: Json) -> list[Json]:
    """Schemas of which a value must fit one: `schema` with plain references followed and plain unions spread out."""
    found: list[Json] = []
    pending = [schema]
    seen = set()
    while pending:
        schema = pending.pop()
        if schema is False or id(schema) in seen:
            continue
        seen.add(id(schema))
        schema = schema if isinstance(schema, dict) else {}
        keywords = assertions(schema)
        if keywords == {"$ref"} and (target := referred_to(schema, root)) is not None:
            pending.append(target)
        elif keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            pending += reversed(schema["anyOf"])
        elif keywords == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
            pending += schema["allOf"]
        elif isinstance(schema.get("type"), list):
            found += [schema | {"type": name} for name in dict.fromkeys(map(str, schema["type"]))]
        else:
            found.append(schema)
    return found


def allowed_types(schema: Any, root: Json) -> set[str]:
    """The types that a schema names, through any references and unions. Empty if it names none."""
    types: set[str] = set()
    pending = [schema]
    seen = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        if own := declared_types(schema) or set(map(type_of, listed_values(schema) or ())):
            types |= own
            continue
        pending.append(referred_to(schema, root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += schema[keyword] if isinstance(schema.get(keyword), list) else []
    return types


def is_plain_text(schema: Json) -> bool:
    """Whether it takes any string of some length, which a grammar can enforce on text that has no JSON quotes."""
    lengths = [schema.get("minLength", 0), schema.get("maxLength", 0)]
    return (
        schema.get("type") == "string"
        and assertions(schema) <= {"type", "minLength", "maxLength"}
        and all(type(length) is int and length >= 0 for length in lengths)
    )


def plain_choices(schema: Json) -> list[Any] | None:
    """The values that it allows, if it is nothing but a list of them."""
    values = listed_values(schema)
    if not values or assertions(schema) - {"type"} not in ({"enum"}, {"const"}):
        return None
    types = declared_types(schema)
    return [value for value in values if not types or type_of(value) in types] or None
