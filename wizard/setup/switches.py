"""The options of `llama setup` that are no field of the distribution."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Switches:
    accept: bool = False  # save without asking at the review
    resume: bool | None = None
    download: bool = True
    force: bool = False
    purpose: str | None = None
