"""Notices a picture's path in a prompt. A model that is given only the path would make up what it shows."""

import re

from llama_wizard.files import is_file
from llama_wizard.wizard import output

_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".heic", ".avif")
# A terminal quotes the path of a dragged file, or escapes its spaces.
_WORD = re.compile(r"""'[^'\n]*'|"[^"\n]*"|(?:\\ |\S)+""")


def _picture_in(prompt: str) -> str | None:
    """A bare name counts only if the file is there, since it may be an example in a question about code."""
    for word in _WORD.findall(prompt):
        path = re.sub(r"\\(\W)", r"\1", word.lstrip("'\"`(").rstrip("'\"`).,:;?!"))
        if path.lower().endswith(_SUFFIXES) and (path.startswith(("/", "~/", "./", "../")) or is_file(path)):
            return path
    return None


def note_pictures(prompt: str) -> None:
    if path := _picture_in(prompt):
        output.say(
            f"The model can't see pictures. It gets only the name {path}, and may guess the rest.", label="Note: "
        )
