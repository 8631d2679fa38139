"""LM Studio's models on disk: PUBLISHER/REPOSITORY/FILE.gguf, in a folder that its settings name."""

import os
from contextlib import suppress
from pathlib import Path

from llama_wizard.errors import BadInputError
from llama_wizard.files import expand, is_folder, read_model_json


def _home() -> Path:
    if chosen := os.environ.get("LMSTUDIO_HOME"):
        return expand(chosen)
    with suppress(OSError, ValueError):
        if pointed := expand("~/.lmstudio-home-pointer").read_text("utf-8").strip():
            return expand(pointed)
    return expand("~/.cache/lm-studio" if is_folder("~/.cache/lm-studio") else "~/.lmstudio")


def folder() -> Path:
    """It may not exist."""
    home = _home().absolute()
    with suppress(BadInputError):  # LM Studio too does without settings that it can't read
        chosen = read_model_json(home / "settings.json").get("downloadsFolder")
        if chosen and isinstance(chosen, str):
            return home / expand(chosen)
    return home / "models"


def files(root: Path) -> list[Path]:
    """Every GGUF but the vision projectors. A large model's parts may lie in a folder inside its repository."""
    with suppress(OSError, ValueError):
        found = [*root.glob("*/*/*.gguf"), *root.glob("*/*/*/*.gguf")]
        return sorted(path for path in found if "mmproj" not in path.name.lower() and not path.name.startswith("."))
    return []
