"""The ray provider's settings. Reading them imports no Ray."""

import re
from importlib.util import find_spec
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from llama_wizard.errors import MachineError
from llama_wizard.providers.built_in import RAY_REQUIREMENT
from llama_wizard.providers.coercion import OPTIONAL, WHOLE, Text, keyword
from llama_wizard.providers.protocol import Reporter
from llama_wizard.providers.reference.config import EngineConfig, ReferenceConfig

Count = Annotated[int, Field(ge=1, le=1024), WHOLE]


def _address(text: str) -> str | None:
    if keyword(text) in ("local", "auto"):
        return "auto" if keyword(text) == "auto" else None
    if text.startswith("ray://"):
        raise ValueError("Ray Client can't stream answers. Run this on a node of the cluster, and give auto.")
    match = re.fullmatch(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\]):([0-9]{1,5})", text)
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError(f"{text!r} is not a Ray address. Give auto, HOST:PORT as `ray start` prints it, or none.")
    return text


def _gpus(value: object) -> float | None:
    if keyword(value) in ("", "none", "null", "auto"):
        return None
    try:
        count = float(str(value))
    except ValueError:
        count = -1
    if not (0.01 <= count < 1 or (0 <= count <= 64 and count.is_integer())):
        raise ValueError(f"{value!r} is not valid. Give a whole number up to 64, or a share of one GPU such as 0.5.")
    return count


class RayConfig(EngineConfig):
    """Replicas of the bundled engine on Ray Serve. The engine's settings are those of each replica."""

    type: Literal["ray"] = "ray"
    replicas: Count = Field(1, description="How many copies of the model share the requests.")
    max_replicas: Annotated[Count | None, OPTIONAL] = Field(
        None, description="How many copies there may be under load, or none for no autoscaling."
    )
    gpus_per_replica: Annotated[float | None, BeforeValidator(_gpus)] = Field(
        None, description="GPUs for each copy, such as 1 or 0.5. With none, one for each rank if the cluster has any."
    )
    address: Annotated[Annotated[Text, AfterValidator(_address)] | None, OPTIONAL] = Field(
        None, description="A running Ray cluster, as auto or HOST:PORT. With none, a private one starts here."
    )

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.most_replicas < self.replicas:
            raise ValueError(f"max_replicas is {self.max_replicas}, below replicas. Give at least {self.replicas}.")
        if self.device.startswith("cuda:"):
            raise ValueError("Ray gives each replica its GPUs. Use device cuda, and CUDA_VISIBLE_DEVICES to choose.")
        gpus, ranks = self.gpus_per_replica, self.tensor_parallel_size
        if gpus is not None and self.device != "auto" and bool(gpus) != (self.device == "cuda"):
            raise ValueError(f"gpus_per_replica is {gpus:g}, but device is {self.device}. Remove one of the two.")
        if gpus and ranks > 1 and gpus < ranks:
            raise ValueError(f"gpus_per_replica is {gpus:g}, and tensor_parallel_size needs {ranks}. Remove it.")
        if gpus and gpus > ranks:
            raise ValueError(f"gpus_per_replica is {gpus:g}, but a replica uses {ranks}. Set tensor_parallel_size.")
        return self

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    def engine(self) -> ReferenceConfig:
        """What one replica runs."""
        changes = {}
        if self.gpus_per_replica is not None and self.device == "auto":
            changes["device"] = "cuda" if self.gpus_per_replica else "cpu"
        if 0 < (self.gpus_per_replica or 0) < 1 and self.offload == "auto":
            changes["offload"] = "none"  # each replica would choose a split that fills the card that they share
        return ReferenceConfig.of(self, **changes)

    def check_installed(self) -> None:
        if not find_spec("ray"):
            fix = f"Use `--environment venv`, or run `pip install '{RAY_REQUIREMENT}'`."
            raise MachineError("The ray provider needs Ray Serve, which is not installed here.", fix)

    def download(self, reporter: Reporter) -> None:
        """On a cluster, each node fetches its own."""
        if self.address:
            self.check()
        else:
            super().download(reporter)
