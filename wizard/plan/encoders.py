"""The plan for an embedding or rerank model, which has no KV cache and no quantization to choose."""

import shutil
from dataclasses import asdict, dataclass
from functools import partial

from llama_wizard import hub
from llama_wizard.errors import MachineError
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.encoders.description import EncoderDescription
from llama_wizard.providers.reference.encoders.needs import EncoderNeed, estimate, weight_type
from llama_wizard.providers.reference.kernels.machine import Machine
from llama_wizard.units import format_bytes
from llama_wizard.wizard import output


@dataclass(frozen=True)
class EncoderPlan:
    """Where an encoder would run, and whether there is room for it."""

    model: str
    task: str
    device: str
    quantization: str
    max_seq_len: int
    need: EncoderNeed
    free_bytes: int | None
    free_disk: int | None

    @property
    def shortfall(self) -> str | None:
        for kind, needed, free in (
            ("memory", self.need.total_bytes, self.free_bytes),
            ("disk", self.need.download_bytes, self.free_disk),
        ):
            if free is not None and needed > free:
                amounts = f"{format_bytes(needed)} of {kind}, and {format_bytes(free)} is free"
                return f"{self.model} does not fit: it needs {amounts}."
        return None

    def show(self, as_json: bool) -> None:
        need = self.need
        if as_json:
            output.print_json(asdict(self) | {"total_bytes": need.total_bytes, "fits": not self.shortfall})
            return
        say = partial(output.say, to=output.results)
        say(f"{self.model} can {self.task} on {self.device}, in {self.quantization}.")
        say(f"Inputs: up to {self.max_seq_len} tokens each")
        say(f"Memory: about {format_bytes(need.total_bytes)} ({format_bytes(need.weights_bytes)} of weights)")
        say(f"Download: {format_bytes(need.download_bytes) if need.download_bytes else 'nothing'}")
        say(self.shortfall or "It fits.", "red" if self.shortfall else "green")


def plan_encoder(config: ReferenceConfig, description: EncoderDescription, machine: Machine) -> EncoderPlan:
    device = machine.device_for(config.device)
    dtype = weight_type(description, config.quantization.type, device.name)
    length = config.encoder_length(description)
    need = estimate(description, config.revision, dtype, length)
    free = device.gpu.free_bytes if device.gpu else machine.free_memory
    disk = None if machine.name else shutil.disk_usage(description.folder).free
    return EncoderPlan(config.model, description.task, device.name, dtype, length, need, free, disk)


def require_encoder_fit(config: ReferenceConfig, machine: Machine, force: bool) -> None:
    try:
        description = config.encoder()
        shortfall = description and plan_encoder(config, description, machine).shortfall
    except hub.ModelUnreachableError as error:
        output.warn(f"Whether it fits is not known yet. {error.problem}")
        return
    if shortfall and not force:
        raise MachineError(shortfall, "Choose a smaller model or max_seq_len. `--force` goes on regardless.")
    if shortfall:
        output.warn(shortfall)
