"""Which modules a quantization config says that it quantizes, and to what."""

import functools
import re
from dataclasses import dataclass
from fnmatch import translate

from llama_wizard.schemes import Scheme

EVERY_LINEAR = "Linear"  # the class, by which compressed-tensors and ModelOpt name every linear layer


@dataclass(frozen=True)
class Patterns:
    """Names of modules, globs, or `re:` and a regular expression that is anchored at its start."""

    written: tuple[str, ...] = ()
    exact: bool = False  # a name means only that module; otherwise it may be any run of parts of a module's name

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(pattern.strip(".") for pattern in self.written)

    @functools.cached_property
    def _expressions(self) -> list[re.Pattern[str]]:
        expressions = []
        for pattern in self.written:
            if pattern.startswith("re:"):
                try:
                    expressions.append(re.compile(pattern.removeprefix("re:")))
                except re.error:
                    continue  # the tensors decide what is loaded, so this can only spoil an estimate
            elif "*" in pattern:
                expressions += [re.compile(translate(glob)) for glob in (pattern, f"{pattern}.*")]
        return expressions

    def match(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        if not self._names.isdisjoint([name] if self.exact else runs):
            return True
        return any(expression.match(name) for expression in self._expressions)

    @property
    def has_every_linear(self) -> bool:
        return EVERY_LINEAR in self._names


@dataclass(frozen=True)
class Coverage:
    """The modules that a config quantizes. A rule that names a module wins over one for every linear layer."""

    rules: tuple[tuple[Patterns, Scheme | None], ...] = ()  # None leaves the modules plain
    ignored: Patterns = Patterns()

    def scheme_of(self, spellings: list[str], is_head: bool = False) -> Scheme | None:
        """For one module, given every name that a config may know it by. A head is quantized only by name."""
        if any(map(self.ignored.match, spellings)):
            return None
        for targets, scheme in self.rules:
            if any(map(targets.match, spellings)):
                return scheme
        return next((scheme for targets, scheme in self.rules if targets.has_every_linear and not is_head), None)
