"""Checks of this machine and this install. One that fails never hides the others."""

import os
import platform
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from llama_wizard import __version__, hardware, hub, installed_torch
from llama_wizard.distributions import tools
from llama_wizard.distributions.build.container_engines import Engine
from llama_wizard.errors import UserError, describe_os_error
from llama_wizard.files import home
from llama_wizard.installation.torch_builds import is_for_display
from llama_wizard.model_names import catalogue
from llama_wizard.providers.reference.kernels.cpu import library
from llama_wizard.providers.reference.kernels.machine import installed_torch_platform
from llama_wizard.providers.reference.planner.plan import free_disk
from llama_wizard.units import counted, format_bytes
from llama_wizard.wizard import output
from llama_wizard.wizard.doctor.findings import Finding

_LITTLE_MEMORY = 2**30
_LITTLE_DISK = 5 * 2**30


def _gpu(gpu: hardware.Gpu) -> Finding:
    described = f"{gpu}, driver {gpu.driver}"
    if not (fault := installed_torch.card_fault(gpu)):
        return Finding("GPU", "ok", described)
    if is_for_display(gpu):
        return Finding("GPU", "skip", f"{described}. It is too old or small for a model, so the CPU is used.")
    cause, fix = fault
    return Finding("GPU", "fail", f"{described}. {cause} {fix}")


def _hardware() -> Iterator[Finding]:
    system = f"{platform.system()} {platform.machine()}"
    yield Finding("llama-wizard", "ok", f"{__version__}, Python {platform.python_version()}, {system}")
    yield Finding("CPU", "ok", f"{hardware.processor_name()}, {counted(hardware.usable_threads(), 'usable core')}")
    free = hardware.available_memory()
    yield Finding("Memory", "ok" if free >= _LITTLE_MEMORY else "warn", f"{format_bytes(free)} free")
    for gpu in (gpus := hardware.gpus()):
        yield _gpu(gpu)
    if not gpus:
        yield Finding("GPU", "skip", "No driver reports one. A container needs `--gpus all` to see one.")


def _cpu_kernels() -> Finding:
    if fault := library.load_fault():
        return Finding("C kernels", "fail", f"{fault}. {library.HOW_TO_BUILD}")
    try:
        return Finding("C kernels", "ok", f"{library.choose_isa()}, of {', '.join(library.supported_isas())}")
    except UserError as error:
        return Finding("C kernels", "fail", str(error))


def _torch_and_kernels() -> Iterator[Finding]:
    output.say("Loading torch, and trying the kernels...", "dim")
    try:
        from llama_wizard.providers.reference.kernels.machine import this_cpu
        from llama_wizard.providers.reference.loading import gpu_report
    except Exception as error:  # a build for another CUDA fails to import in many ways
        fix = "Install a build that suits this machine from https://pytorch.org/get-started/."
        yield Finding("torch", "fail", f"It can't be imported ({type(error).__name__}: {error}). {fix}")
        return
    yield Finding("torch", "ok", f"{metadata.version('torch')}, built for {installed_torch_platform()}")
    on_cpu = gpu_report.check_device(this_cpu()) if _cpu_kernels().status == "ok" else []
    for check in (*on_cpu, *gpu_report.check_devices()):
        yield Finding(check.device, "ok" if check.passed else "fail", f"{check.kernel}: {check.detail}")


def _engine_fault(name: str) -> str | None:
    """What would stop a working container engine from building or running our image."""
    engine = Engine.at(tools.locate(name) or name)
    try:
        engine.check_can_build()
        if hardware.nvidia_gpus():
            engine.check_can_use_nvidia()
    except UserError as error:
        return str(error)
    return None


def _tools() -> Iterator[Finding]:
    for tool in tools.report():
        if tool.kind != "uv":
            fault = tool.fault or (_engine_fault(str(tool.name)) if tool.kind == "container" else None)
            yield Finding(tool.kind.capitalize(), "warn" if fault else "ok", fault or f"{tool.name} {tool.version}")


def _hub() -> Iterator[Finding]:
    from huggingface_hub import constants, get_token, whoami

    if constants.HF_HUB_OFFLINE:
        yield Finding("Hub", "skip", "HF_HUB_OFFLINE is set, so only models on disk can run.")
        return
    model = next(entry.id for entry in catalogue() if not entry.gated)
    try:
        with hub.talking_to_hub(model, None):
            hub.list_files(model, None)
    except UserError as error:
        yield Finding("Hub", "warn", str(error))
        return
    yield Finding("Hub", "ok", "It answers.")
    if not get_token():
        yield Finding("Hub login", "skip", "None. Only gated and private models need `hf auth login`.")
        return
    try:
        yield Finding("Hub login", "ok", str(whoami()["name"]))
    except Exception as error:  # only its type is shown, since its text can hold the token
        fix = "Change HF_TOKEN." if os.environ.get("HF_TOKEN") else "Run `hf auth login`."
        yield Finding("Hub login", "warn", f"The token was not accepted ({type(error).__name__}). {fix}")


def _disk(check: str, folder: Path, variable: str) -> Finding:
    try:
        with tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.absolute().parents) if path.exists())):
            free = free_disk(folder)
    except OSError as error:
        return Finding(check, "fail", f"Can't write to {folder}: {describe_os_error(error)}. Set {variable}.")
    advice = "" if free >= _LITTLE_DISK else f". {variable} can name a larger disk."
    return Finding(check, "warn" if advice else "ok", f"{format_bytes(free)} free in {folder}{advice}")


def examine() -> Iterator[Finding]:
    yield from _hardware()
    yield _cpu_kernels()
    yield from _torch_and_kernels()
    yield from _tools()
    yield from _hub()
    yield _disk("Downloads", hub.cache_folder(), "HF_HOME")
    yield _disk("Home", home(), "LLAMA_WIZARD_HOME")
