"""Bounds on a request's texts, JSON and grammars. They lie far above what clients send."""

from collections.abc import Iterator

from llama_wizard.errors import OptionError
from llama_wizard.generation import Json, Request
from llama_wizard.providers.reference.text.schemas import referred_to, subschemas

MOST_LEVELS = 64
MOST_VALUES = 200_000
MOST_BAD_WORD_CHARACTERS = 2**18
MOST_TOKENIZED = 2**20  # tokens, which take about two seconds
MOST_DECODED_TOKENS = 2**20
MOST_DECODED_CHARACTERS = 2**24
# These apply only to schemas that are enforced. Those that a model is merely shown are bounded by its context.
MOST_REFERENCE_LEVELS = 256
MOST_GRAMMAR_CHARACTERS = 2**21


def check_json(value: object, option: str) -> None:
    """Works level by level, so that no depth can overflow the stack."""
    level = [value]
    count = 0
    for _ in range(MOST_LEVELS):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        count += sum(map(len, containers))
        if count > MOST_VALUES:
            raise OptionError(option, f"{option} holds over {MOST_VALUES:,} JSON values.", "Make it smaller.")
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        if not level:
            return
    raise OptionError(option, f"{option} is nested over {MOST_LEVELS} levels deep.", "Make it flatter.")


def _reached_from(schema: Json, root: Json) -> Iterator[Json]:
    yield from subschemas(schema)
    if (target := referred_to(schema, root)) is not None:
        yield target


def check_references(root: Json, option: str) -> None:
    """A chain of `$ref` nests a schema deeper than its JSON shows, and llguidance follows it by recursion."""
    seen = {id(root)}
    path = [_reached_from(root, root)]
    while path:
        schema = next(path[-1], None)
        if schema is None:
            path.pop()
        elif id(schema) not in seen:
            seen.add(id(schema))
            path.append(_reached_from(schema, root))
        if len(path) > MOST_REFERENCE_LEVELS:
            problem = f"The schema in {option} is nested over {MOST_REFERENCE_LEVELS} levels deep through $ref."
            raise OptionError(option, problem, "Make it flatter.")


def check_enforced(request: Request) -> None:
    if request.json_schema is not None:
        check_references(request.json_schema, "response_format")
    for tool in request.tools:
        if tool.parameters and (tool.strict or request.tool_choice == "required"):
            check_references(tool.parameters, "tools")
