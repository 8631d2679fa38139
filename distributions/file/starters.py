"""The distribution files that come with llama-wizard, to start from."""

from importlib import resources
from pathlib import Path

from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.file.answers import Answers
from llama_wizard.distributions.yaml_file import parse
from llama_wizard.errors import BadInputError
from llama_wizard.suggest import advise


def _files() -> dict[str, bytes]:
    folder = resources.files("llama_wizard.templates").joinpath("starters")
    return {file.name.removesuffix(".yaml"): file.read_bytes() for file in folder.iterdir()}


def descriptions() -> dict[str, str]:
    """Each file's first line says what it is for."""
    return {name: content.decode().splitlines()[0].lstrip("# ") for name, content in sorted(_files().items())}


def load(name: str, flags: Answers | None = None) -> Distribution:
    files, wanted = _files(), name.strip().lower().replace("_", "-")
    if wanted not in files:
        raise BadInputError(f"No template is called {name!r}.", advise(wanted, sorted(files)))
    return parse(files[wanted], wanted, Path.cwd(), flags)
