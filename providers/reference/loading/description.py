"""What a start must know of a model before it reads weights. The weight cache remembers it for the next start."""

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llama_wizard import weight_cache
from llama_wizard.architecture import spec_from
from llama_wizard.architecture.foreign import has_own_code
from llama_wizard.checkpoint import containers
from llama_wizard.checkpoint.adapter import adapter_file
from llama_wizard.checkpoint.quantization import read_quantization
from llama_wizard.inventory.contents import StoredAs
from llama_wizard.providers.reference.model.decision import Decision, Settings
from llama_wizard.schemes import Scheme

if TYPE_CHECKING:
    from llama_wizard.providers.reference.formats.opened import Checkpoint


class Description:
    """A model's spec, and how it is stored. The checkpoint, which needs torch, is opened only if it must be."""

    def __init__(self, name: str, folder: Path, settings: Settings) -> None:
        self.name, self.folder, self._settings = name, folder, settings
        self._written = containers.read_config(folder, name)
        self.spec = spec_from(self._written, name)
        self.fingerprint = self._fingerprint()
        runs_own_code = settings.trust_remote_code and has_own_code(self._written)
        remembered = [] if runs_own_code else weight_cache.descriptions(name, self.fingerprint)
        self._sizes: dict[str, int] = {each["scheme"]: each["weights_bytes"] for each in remembered}
        if remembered:
            self._config, stored = remembered[0]["config"], remembered[0]["stored"]
            self.stored = StoredAs(**{**stored, "scheme": stored["scheme"] and Scheme(**stored["scheme"])})
            if self._config != self._written:
                self.spec = spec_from(self._config, name)
        else:
            # An adapter can change the config, and so can the tensors of a model in Meta's layout.
            self._config, self.spec = self.checkpoint.config, self.checkpoint.spec
            self.stored = replace(self.checkpoint.inventory.stored_as, is_adapted=bool(settings.adapter))

    def _fingerprint(self) -> str:
        """Of all that the weights depend on. Empty if a file is missing, which opening the checkpoint explains."""
        files, quantization = (
            containers.weight_files(self.folder),
            read_quantization(self._written, self.folder, self.name),
        )
        if adapter := self._settings.adapter:
            files += [adapter / containers.ADAPTER_CONFIG_FILE, adapter_file(adapter)]
        try:
            return weight_cache.fingerprint(files, (self.spec, quantization))
        except OSError:
            return ""

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        from llama_wizard.providers.reference.formats.opened import Checkpoint

        settings = self._settings
        return Checkpoint(self.name, self.folder, settings.adapter, settings.trust_remote_code, self._written)

    def weights_bytes(self, decision: Decision) -> int:
        """Of the whole model's matrices."""
        if (key := _schemes(decision)) not in self._sizes:
            checkpoint = self.checkpoint
            self._sizes[key] = checkpoint.inventory.weights_bytes(decision.scheme, decision.head, checkpoint.adapted)
        return self._sizes[key]

    def as_json(self, decision: Decision) -> dict[str, Any]:
        """What the weight cache keeps with the weights."""
        size = {"scheme": _schemes(decision), "weights_bytes": self.weights_bytes(decision)}
        return {"config": self._config, "stored": asdict(self.stored), **size}


def _schemes(decision: Decision) -> str:
    return f"{decision.scheme}, head {decision.head}"
