"""The user's pip settings, in a form that can go into an image's build."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from llama_wizard.distributions.build.recipe import Recipe
from llama_wizard.files import expand
from llama_wizard.installation.torch_choice import TorchChoice, pip_command

_PLACES = ("index-url", "extra-index-url", "find-links")
_PLAIN = ("trusted-host", "proxy", "timeout", "default-timeout", "retries", "no-index", "compile", "no-compile")
_SECTIONS = ("global", "install", ":env:")  # the later wins


@dataclass(frozen=True)
class PipSettings:
    """The settings that `pip install` would use, by their names in pip.conf."""

    values: dict[str, str] = field(repr=False)

    @classmethod
    def read(cls) -> "PipSettings":
        """Pip itself merges its files and variables."""
        answer = pip_command("config", "list")
        lines = [line.partition("=") for line in (answer.stdout if answer else "").splitlines()]
        return cls(
            {
                key.removeprefix(f"{section}."): ast.literal_eval(value)
                for section in _SECTIONS
                for key, _, value in lines
                if key.startswith(f"{section}.")
            }
        )

    @property
    def certificates(self) -> Path | None:
        path = expand(self.values.get("cert", ""))
        return path if path.is_file() else None

    def config_text(self) -> str:
        """A pip.conf for an image's build. It leaves out this machine's folders, which the build can't see."""
        kept = {key: " ".join(self.values[key].split()) for key in _PLAIN if key in self.values}
        for key in _PLACES:
            if urls := [url for url in self.values.get(key, "").split() if url.startswith(("http:", "https:"))]:
                kept[key] = " ".join(urls)
        if self.certificates:
            kept["cert"] = "/run/secrets/certificates"
        return "[global]\n" + "".join(f"{key} = {value}\n" for key, value in kept.items())

    @property
    def wheel_folders(self) -> list[Path]:
        """The places in `find-links` that are folders on this machine."""
        places = self.values.get("find-links", "").split()
        paths = (expand(url2pathname(urlsplit(p).path) if p.startswith("file:") else p) for p in places)
        return [path for path in paths if path.is_dir()]

    def local_wheels(self, recipe: Recipe, torch: TorchChoice | None) -> list[Path]:
        """The wheels in the user's `find-links` folders that the recipe pins."""
        wheels = []
        for wheel in (wheel for folder in self.wheel_folders for wheel in sorted(folder.glob("*.whl"))):
            try:
                name, version, *_ = parse_wheel_filename(wheel.name)
            except InvalidWheelFilename:
                continue
            if recipe.pins.get(name) == version.public and version.local in (None, torch and torch.build):
                wheels.append(wheel)
        return wheels
