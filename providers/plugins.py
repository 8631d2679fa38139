"""Finds providers through their entry point. A broken plug-in harms only those who choose it."""

import functools
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar, get_args, get_origin

from pydantic import Secret, SecretBytes, SecretStr

from llama_wizard.errors import UserError
from llama_wizard.providers.coercion import keyword
from llama_wizard.providers.protocol import ProviderConfig

GROUP = "llama_wizard.providers"
OUR_PACKAGE = "llama-wizard"

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ProviderEntry:
    """What a package registers to add a provider: where its config and its factory are, and what they need."""

    config: str  # a ProviderConfig class, as "module:name"; must be light to import
    factory: str  # called with that config and a Reporter
    summary: str = ""  # for the wizard's list
    questions: tuple[str, ...] = ()  # the fields that the wizard asks in turn; by default, all
    requirements: tuple[str, ...] = ()  # what its environment needs. The bundled engine's are left out unless listed.
    model_fields: tuple[str, ...] = ()  # the fields that name files on this machine, to mount or to bundle
    brings_cuda: bool = False  # its requirements choose every version, and a CUDA build of torch


def _package(point: metadata.EntryPoint) -> str:
    return re.sub(r"[-_.]+", "-", point.dist.name).lower() if point.dist else point.module


@functools.cache
def _points() -> dict[str, list[metadata.EntryPoint]]:
    found: dict[str, list[metadata.EntryPoint]] = {}
    # Ours come first, so that no plug-in takes one of their names.
    for point in sorted(metadata.entry_points(group=GROUP), key=lambda point: not _is_ours(point)):
        found.setdefault(keyword(point.name), []).append(point)
    if not any(_is_ours(points[0]) for points in found.values()):
        raise UserError("This install of llama-wizard has registered no providers.", "Install it again.")
    return found


@functools.cache
def _own_points() -> dict[str, metadata.EntryPoint]:
    """Reading one package's entry points is far quicker than searching them all."""
    try:
        points = metadata.distribution(OUR_PACKAGE).entry_points.select(group=GROUP)
    except metadata.PackageNotFoundError:
        return {}
    return {point.name: point for point in points}


def _points_called(name: str) -> list[metadata.EntryPoint]:
    return [_own_points()[name]] if name in _own_points() else _points()[name]


def _is_ours(point: metadata.EntryPoint) -> bool:
    return point.module == "llama_wizard.providers.built_in"


def package_of(name: str) -> str:
    return _package(_points_called(name)[0])


def _broken(name: str, fault: str) -> UserError:
    package = package_of(name)
    return UserError(f"The {name} provider of {package} is broken: {fault}", f"Upgrade or uninstall {package}.")


def _loaded(name: str, load: Callable[[], Any]) -> Any:
    if _is_ours(_points_called(name)[0]):
        return load()
    try:
        return load()
    except Exception as error:
        raise _broken(name, f"{type(error).__name__}: {error}.") from error


def load_entry(name: str) -> ProviderEntry:
    first, *others = points = _points_called(name)
    if others and not _is_ours(first):
        packages = " and ".join(sorted(map(_package, points)))
        raise UserError(f"{packages} each have a provider called {name}.", "Uninstall all but one.")
    if not isinstance(entry := _loaded(name, first.load), ProviderEntry):
        raise _broken(name, f"{first.value} is no ProviderEntry.")
    return entry


def _is_secret(annotation: object) -> bool:
    return annotation in (Secret, SecretBytes, SecretStr) or any(
        map(_is_secret, filter(None, (get_origin(annotation), *get_args(annotation))))
    )


def load_config_type(name: str) -> type[ProviderConfig]:
    entry = load_entry(name)
    found = _loaded(name, lambda: pkgutil.resolve_name(entry.config))
    if not (isinstance(found, type) and issubclass(found, ProviderConfig)):
        raise _broken(name, f"{entry.config} is no ProviderConfig.")
    if found.model_fields["type"].default != name:
        raise _broken(name, f"the `type` of {entry.config} must default to {name!r}.")
    if unknown := [field for field in (*entry.questions, *entry.model_fields) if field not in found.model_fields]:
        raise _broken(name, f"{entry.config} has no field {unknown[0]}.")
    if secrets := [key for key, field in found.model_fields.items() if _is_secret(field.annotation)]:
        raise _broken(name, f"{secrets[0]} would be saved as asterisks. A key belongs in `api_key: KeyReference`.")
    return found


def load_factory(name: str) -> Any:
    entry = load_entry(name)
    return _loaded(name, lambda: pkgutil.resolve_name(entry.factory))


class ByProvider(Mapping[str, T]):
    """Has a key for each installed provider, and imports only what is looked up."""

    def __init__(self, load: Callable[[str], T]) -> None:
        self._load = load

    def __getitem__(self, name: str) -> T:
        return self._load(name)

    def __contains__(self, name: object) -> bool:
        return name in _own_points() or name in _points()

    def __iter__(self) -> Iterator[str]:
        return iter(_points())

    def __len__(self) -> int:
        return len(_points())
