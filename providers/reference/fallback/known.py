"""Which model types transformers can run. The planner asks too, so this imports neither it nor torch."""

import functools
import importlib.util
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from llama_wizard.architecture.foreign import has_own_code
from llama_wizard.errors import BadInputError

_TABLE = re.compile(r"^MODEL_FOR_CAUSAL_LM_MAPPING_NAMES = (.*?)^\)", re.MULTILINE | re.DOTALL)
_ROW = re.compile(r'\(\s*"([^"]+)",')


@functools.cache
def listed_model_types() -> frozenset[str]:
    """Read from the source of the installed transformers, since importing it takes seconds. Empty without it."""
    package = importlib.util.find_spec("transformers")
    if not package or not package.origin:
        return frozenset()
    source = Path(package.origin).parent / "models" / "auto" / "modeling_auto.py"
    table = _TABLE.search(source.read_text("utf-8")) if source.is_file() else None
    return frozenset(_ROW.findall(table[1]) if table else ())


def require_among(known: Collection[str], name: str, config: dict[str, Any], trust_remote_code: bool) -> None:
    """Refuses a model that is of none of the `known` types, unless it may run code of its own."""
    if config["model_type"] in known or (trust_remote_code and has_own_code(config)):
        return
    if has_own_code(config):
        raise BadInputError(
            f"{name} needs the Python code in its repository.",
            "If you trust its author to run anything on this machine, add `--trust-remote-code`.",
        )
    from importlib.metadata import version  # slow to import

    raise BadInputError(
        f"The model_type of {name} is {config['model_type']!r}, which is no causal language model that "
        f"llama-wizard or transformers {version('transformers')} knows.",
        "Upgrade transformers, or choose another model.",
    )
