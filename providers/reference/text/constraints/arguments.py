"""The grammar of one tool's arguments, in each notation.

llguidance enforces a schema only on JSON. So these rules spell out what a notation writes in its own way, and leave
every other value to llguidance, as JSON. Each notation's reader takes that too.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llama_wizard.generation import Json
from llama_wizard.providers.reference.text.calls.literals import GEMMA_QUOTE
from llama_wizard.providers.reference.text.calls.notations import (
    GemmaObject,
    JsonObject,
    Notation,
    PythonKeywords,
    Tags,
    to_json,
)
from llama_wizard.providers.reference.text.constraints.lark import ANY_TEXT, Lark, either
from llama_wizard.providers.reference.text.schemas import (
    DEFINITIONS,
    alternatives,
    assertions,
    is_plain_text,
    plain_choices,
    rewritten,
)

_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
_ROOT = "#/$defs/root"
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_UNWRITABLE_IN_A_KEY = frozenset("<>\"':=,{}[]()\n")
_MOST_COUNTED_ITEMS = 64

# Gives the grammar of one member, from its key and its schema. With no key, the model chooses one.
_Member = Callable[[str | None, Any], str]


def _is_plain_object(schema: Json) -> bool:
    """Whether `_members` can enforce it, and its keys can be written without quotes."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return (
        schema.get("type") == "object"
        and assertions(schema) <= _PLAIN_OBJECT
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(key and key == key.strip() and _UNWRITABLE_IN_A_KEY.isdisjoint(key) for key in properties)
    )


def _is_plain_array(schema: Json) -> bool:
    counts = (schema.get("minItems", 0), schema.get("maxItems", _MOST_COUNTED_ITEMS))
    return (
        schema.get("type") == "array"
        and assertions(schema) <= {"type", "items", "minItems", "maxItems"}
        and isinstance(schema.get("items", {}), dict)
        and all(type(count) is int for count in counts)
        and 0 <= counts[0] <= counts[1] <= _MOST_COUNTED_ITEMS
        and counts[1] > 0
    )


def _text_of(schema: Json) -> str:
    if not {"minLength", "maxLength"} & schema.keys():
        return ANY_TEXT
    return f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"


def _pointing_into_root(schema: Json) -> Json:
    reference = schema.get("$ref")
    if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
        schema = schema | {"$ref": _ROOT + reference[1:]}
    return {keyword: value for keyword, value in schema.items() if keyword != "$id"}


class ArgumentsGrammar:
    """Writes the rules for one tool's schema."""

    def __init__(self, lark: Lark, root: Json) -> None:
        self._lark = lark
        self._root = root
        self._gemma_rules: dict[str, str] = {}

    def _json(self, schema: Json) -> str:
        """For a part of the root, whose references must go on pointing into that."""
        if '"$ref"' in to_json(schema):
            own = {keyword: value for keyword, value in schema.items() if keyword not in DEFINITIONS}
            schema = rewritten(own | {"$defs": {"root": self._root}}, _pointing_into_root)
        return self._lark.json({key: value for key, value in schema.items() if key != "description"})

    def _members(self, schema: Json, member: _Member, separator: str, keys: Sequence[str] | None = None) -> str:
        """The listed properties in their order, each required one present. If it lists none, any."""
        lark = self._lark
        properties = schema.get("properties", {})
        if not properties and alternatives(others := schema.get("additionalProperties", {}), self._root):
            one = lark.rule(member(None, others))
            return f"({one} ({separator} {one})*)?"
        required = set(schema.get("required", ()))
        # From the last property back: what may follow another member, and what may come first.
        following = first = '""'
        for key in reversed(list(properties) if keys is None else keys):
            if not alternatives(properties[key], self._root):
                continue
            present = f"{lark.rule(member(key, properties[key]))} {following}"
            first = lark.rule(present if key in required else f"{present} | {first}")
            following = lark.rule(f"{separator} {present}" + ("" if key in required else f" | {following}"))
        return first

    def _around_key(self, pattern: str, key: str | None) -> str:
        before, _, after = pattern.partition("$key")
        literal = self._lark.literal
        return f"{literal(before)} {_ANY_KEY} {literal(after)}" if key is None else literal(before + key + after)

    def _python_value(self, schema: Json) -> str:
        """JSON, or Python's spelling of a constant."""
        spellings = {"boolean": '"True" | "False"', "null": '"None"'}
        if assertions(schema) == {"type"} and (python := spellings.get(str(schema["type"]))):
            return either([self._json(schema), python])
        return self._json(schema)

    def _keyword(self, key: str | None, schema: Any) -> str:
        return f"{self._around_key('$key=', key)} {either(map(self._python_value, alternatives(schema, self._root)))}"

    def _tagged(self, tags: Tags, key: str | None, schema: Any) -> str:
        lark = self._lark
        as_text = self._around_key(tags.before, key)
        as_json = self._around_key(tags.before_json or tags.before, key)
        closing = lark.literal(tags.after)
        options = []
        for option in alternatives(schema, self._root):
            if choices := plain_choices(option):
                options += [
                    f"{as_text} {lark.literal(value + tags.after)}"
                    if isinstance(value, str)
                    else f"{as_json} {lark.literal(to_json(value) + tags.after)}"
                    for value in choices
                ]
                continue
            if is_plain_text(option) or not assertions(option):
                options.append(f"{as_text} {lark.text_through(tags.after, _text_of(option))}")
            if not is_plain_text(option):
                options.append(f"{as_json} {self._python_value(option)} {closing}")
        return either(options)

    def _gemma_member(self, key: str | None, schema: Any) -> str:
        return f"{self._around_key('$key:', key)} {self._gemma_value(schema)}"

    def _gemma_value(self, schema: Any) -> str:
        """A rule for each distinct schema, since a schema may hold itself."""
        key = to_json(schema)
        if key not in self._gemma_rules:
            name = self._gemma_rules[key] = self._lark.new_name()
            self._lark.define(name, either(map(self._gemma_option, alternatives(schema, self._root))))
        return self._gemma_rules[key]

    def _gemma_option(self, schema: Json) -> str:
        lark = self._lark
        if not assertions(schema):
            return self._gemma_value({"type": ["string", "number", "boolean", "null", "array", "object"]})
        if choices := plain_choices(schema):
            return either(lark.literal(GemmaObject().write(value)) for value in choices)
        if is_plain_text(schema):
            return f"{lark.literal(GEMMA_QUOTE)} {lark.text_through(GEMMA_QUOTE, _text_of(schema))}"
        if _is_plain_object(schema):
            keys = sorted(schema.get("properties", {}), key=str.lower)  # as its template shows them
            return " ".join(['"{"', self._members(schema, self._gemma_member, '","', keys), '"}"'])
        if _is_plain_array(schema) and alternatives(schema.get("items", {}), self._root):
            item = self._gemma_value(schema.get("items", {}))
            fewest = schema.get("minItems", 0)
            more = f"{{{max(fewest - 1, 0)},{schema['maxItems'] - 1 if 'maxItems' in schema else ''}}}"
            return f'"[" ({item} ("," {item}){more}){"" if fewest else "?"} "]"'
        return self._json(schema)

    def write(self, notation: Notation) -> str | None:
        """None if the schema asks for more than can be enforced in this notation."""
        if isinstance(notation, JsonObject):
            return self._lark.json(self._root)
        # The root always has a `type`, which would hide a plain reference or union beside it.
        untyped = {keyword: value for keyword, value in self._root.items() if keyword != "type"}
        objects = [{"type": "object"} | option for option in alternatives(untyped, self._root)]
        if isinstance(notation, GemmaObject):
            is_plain = all(map(_is_plain_object, objects))
            return either(map(self._gemma_option, objects)) if objects and is_plain else self._lark.json(self._root)
        if not objects or not all(map(_is_plain_object, objects)):
            return None
        if isinstance(notation, PythonKeywords):
            return f'"(" {either(self._members(each, self._keyword, "/, ?/") for each in objects)} ")"'
        return either(self._members(each, lambda *member: self._tagged(notation, *member), "") for each in objects)
