"""A folder that appears only once it is whole."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from llama_wizard import text_files
from llama_wizard.checkpoint.containers import CONFIG_FILE, INDEX_FILE, WHOLE_FILE
from llama_wizard.checkpoint.quantization import SIDE_FILES
from llama_wizard.errors import BadInputError, MachineError, UserError, describe_os_error
from llama_wizard.files import read_model_json
from llama_wizard.units import format_bytes

# Left beside the new files, these would be read as part of the model.
_MODEL_FILES = (
    *(WHOLE_FILE, "model-*-of-*.safetensors", INDEX_FILE, CONFIG_FILE),
    *("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json"),
    *(*SIDE_FILES, *text_files.PATTERNS),
)


def _is_empty(folder: Path) -> bool:
    return all(entry.match(".*.partial") for entry in folder.iterdir())


def _has_another_programs_config(folder: Path) -> bool:
    try:
        return (folder / CONFIG_FILE).exists() and "model_type" not in read_model_json(folder / CONFIG_FILE)
    except BadInputError:
        return True


def check_output(output: Path, force: bool, sources: list[Path]) -> None:
    """`sources` are the folders that the source's files lie in."""
    if any(output == source.resolve() for source in sources):
        raise BadInputError(f"{output} holds the source itself.", "Choose another --output.")
    try:
        if output.exists() and not output.is_dir():
            raise BadInputError(f"{output} is a file.", "Give a folder as --output.")
        if output.exists() and not (force or _is_empty(output)):
            raise BadInputError(
                f"{output} is not empty.", "Choose another --output, or add --force to replace its model."
            )
        if _has_another_programs_config(output):
            raise BadInputError(
                f"{output / CONFIG_FILE} is not a model's, and would be overwritten.",
                "Choose another --output, or move that file.",
            )
    except OSError as error:
        raise BadInputError(f"Can't use {output}: {describe_os_error(error)}.", "Choose another --output.") from error


def _remove_abandoned(place: Path, prefix: str) -> None:
    for partial in place.glob(f"{glob.escape(prefix)}*.partial"):
        owner = partial.name.removeprefix(prefix).removesuffix(".partial")
        if owner.isdecimal() and (int(owner) == os.getpid() or not psutil.pid_exists(int(owner))):
            shutil.rmtree(partial)


def _replace_model(output: Path, partial: Path) -> None:
    """Files that are no part of a model stay.

    The old config.json is removed first and the new one added last, so that a mixture never looks like a model.
    """
    new = [file.relative_to(partial) for file in partial.rglob("*") if file.is_file()]
    new.sort(key=lambda name: name == Path(CONFIG_FILE))
    old = partial / "old"
    stale = {file for pattern in _MODEL_FILES for file in output.glob(pattern)}
    stale |= {output / name for name in new if os.path.lexists(output / name)}
    leaving = sorted(stale, key=lambda file: file != output / CONFIG_FILE)
    moves = [(file, old / file.relative_to(output)) for file in leaving]
    moves += [(partial / name, output / name) for name in new]
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        raise


@contextmanager
def building(output: Path, force: bool, needed_bytes: int) -> Iterator[Path]:
    # An output folder that exists may be a mount of its own, and a rename can't cross mounts. So we build inside it.
    place, prefix = (output, ".") if output.is_dir() else (output.parent, f".{output.name}.")
    partial = place / f"{prefix}{os.getpid()}.partial"
    try:
        place.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(place, prefix)
        if needed_bytes > (free := shutil.disk_usage(place).free):
            raise MachineError(
                f"{output} needs {format_bytes(needed_bytes)} of disk, and {format_bytes(free)} is free.",
                "Free some space, or choose another --output.",
            )
        partial.mkdir()
        yield partial
        if place == output and (force or _is_empty(output)):
            _replace_model(output, partial)
        else:
            partial.rename(output)  # which fails if someone has filled it meanwhile
    except OSError as error:
        raise UserError(
            f"Can't write {output}: {describe_os_error(error)}.", "Check the folder's permissions and free space."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
