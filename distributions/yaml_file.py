"""Reads and writes distribution files. Faults name the file and the line."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path

from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file import llama_stack
from llama_wizard.distributions.file.answers import Answers, location_of, with_answers
from llama_wizard.distributions.file.variables import escape_paths, substitute_all
from llama_wizard.distributions.file.yaml_text import LARGEST_FILE, Document, read_document, write_document
from llama_wizard.errors import BadInputError, describe_os_error
from llama_wizard.providers.coercion import ConfigError, Fault, coerce, keyword

# Told what an imported file holds that is not used.
Notify = Callable[[str], None]
log_note: Notify = logging.getLogger("llama_wizard").warning
_Location = tuple[str, ...]


def _overlap(first: _Location, second: _Location) -> bool:
    return all(keyword(one) == keyword(other) for one, other in zip(first, second, strict=False))


def _coerce(data: object, folder: Path) -> Distribution:
    faults: list[Fault] = []
    try:
        distribution = coerce(Distribution, substitute_all(data, faults), folder=folder)
    except ConfigError as error:
        # A value whose variable is unset would be reported again, as missing.
        unset = [tuple(map(keyword, fault.location)) for fault in faults]
        faults += [fault for fault in error.faults if fault.location not in unset]
    if faults:
        raise ConfigError(faults)
    return distribution


def _replaced(data: object, location: _Location, value: object) -> object:
    if not location:
        return value
    if not isinstance(data, dict | None):
        return data
    fields = dict(data or {})
    key = next((key for key in fields if keyword(key) == location[0]), location[0])
    return {**fields, key: _replaced(fields.get(key), location[1:], value)}


def _coerce_with_flags(data: object, folder: Path, flags: Answers) -> Distribution:
    """A flag also stands in for a value that the file lacks or has wrong."""
    try:
        return _coerce(data, folder)
    except ConfigError as error:
        for key, value in flags.items():
            if any(_overlap(location_of(key), fault.location) for fault in error.faults):
                is_folder = key == "model" and Path(str(value), "config.json").is_file()
                data = _replaced(data, location_of(key), str(Path(str(value)).absolute()) if is_folder else value)
        return _coerce(data, folder)


def _located(fault: Fault, document: Document, origins: dict[_Location, _Location]) -> tuple[int, str]:
    location = origins.get(fault.location[:2]) or origins.get(fault.location[:1]) or fault.location
    if origins and fault.location == ("provider", "model") and "is required" in fault.message:
        return document.line_of(location), "This file names no model. Give one with `--model`."
    return document.line_of(location), str(fault)


def parse(
    raw: bytes, source: str, folder: Path, flags: Answers | None = None, notify: Notify = log_note
) -> Distribution:
    """Relative model folders are taken from `folder`. Flags beat the file."""
    document = read_document(raw, source)
    imported = llama_stack.Imported()
    data, faults = document.data, list(document.faults)
    try:
        if llama_stack.is_llama_stack(data):
            imported = llama_stack.import_file(data)
            data = imported.data
        distribution = _coerce_with_flags(data, folder, flags or {})
    except ConfigError as error:
        faults += [_located(fault, document, imported.origins) for fault in error.faults]
    if faults:
        raise BadInputError("\n".join(f"{source}:{line}: {fault}" for line, fault in sorted(faults)))
    for note in imported.notes:
        notify(note)
    return with_answers(distribution, flags) if flags else distribution


def read_distribution(path: Path | str, flags: Answers | None = None, notify: Notify = log_note) -> Distribution:
    """Reads a distribution file or one of Llama Stack's, or standard input for `-`."""
    if str(path) == "-":
        return parse(sys.stdin.buffer.read(LARGEST_FILE + 1), "<stdin>", Path.cwd(), flags, notify)
    try:
        with Path(path).open("rb") as file:
            raw = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise BadInputError(f"Can't read {path}: {describe_os_error(error)}.", "Check the path.") from error
    return parse(raw, str(path), Path(path).absolute().parent, flags, notify)


def to_yaml(distribution: Distribution) -> str:
    return write_document(escape_paths(distribution.model_dump(mode="json")))
