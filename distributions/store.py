"""The saved distributions, each in a folder of its own under our home."""

import shutil
from pathlib import Path

from llama_wizard.distributions.config import Distribution, is_name
from llama_wizard.distributions.yaml_file import read_distribution, to_yaml
from llama_wizard.errors import BadInputError, UserError, describe_os_error
from llama_wizard.files import home, write_text
from llama_wizard.suggest import nearest

_FILE = "distribution.yaml"


def _root() -> Path:
    return home() / "distributions"


def path_of(name: str) -> Path:
    assert is_name(name)
    return _root() / name / _FILE


def names() -> list[str]:
    return sorted(path.parent.name for path in _root().glob(f"*/{_FILE}") if is_name(path.parent.name))


def exists(name: str) -> bool:
    return name in names()


def did_you_mean(name: str) -> str:
    match = nearest(name, names())
    return f"Did you mean the distribution {match!r}? " if match else ""


def require(name: str) -> Path:
    if not exists(name):
        raise BadInputError(
            f"No distribution is called {name!r}.",
            f"{did_you_mean(name)}`llama list` shows them, and `llama setup` makes one.",
        )
    return path_of(name)


def load(name: str) -> Distribution:
    # The folder's name wins, so that a copied or renamed folder is never saved over its original.
    return read_distribution(require(name)).model_copy(update={"name": name})


def unused_name(name: str) -> str:
    taken = names()
    candidates = (name, *(f"{name}-{number}" for number in range(2, len(taken) + 2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def save(distribution: Distribution) -> Path:
    path = path_of(distribution.name)
    write_text(path, to_yaml(distribution))
    return path


def remove(name: str) -> None:
    folder = require(name).parent
    try:
        if folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder)
    except OSError as error:
        raise UserError(f"Can't remove {folder}: {describe_os_error(error)}.", "Check its permissions.") from error
