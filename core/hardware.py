"""What this machine has, found without torch."""

import itertools
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from llama_wizard.units import format_bytes

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
SYSFS = Path("/sys")

_MOST_MIG_SLICES = 7
_BUILT_IN_GRAPHICS_BYTES = 2 * 2**30  # a processor's built-in graphics get up to this much, too little for a model


@dataclass(frozen=True)
class Gpu:
    """A card as its driver reports it, or as `--hardware` describes it."""

    name: str
    capability: tuple[int, int]  # on ROCm, (9, 4) for gfx942
    free_bytes: int
    total_bytes: int = 0
    driver: str = ""
    platform: Literal["cuda", "rocm", "mps"] = "cuda"
    driver_cuda: int = field(default=0, compare=False)  # the newest major version of CUDA that the driver runs
    architecture: str = field(default="", compare=False)  # on ROCm, such as gfx942

    @property
    def has_fp8_cores(self) -> bool:
        """Only NVIDIA's count. AMD's MI300 computes in e4m3fnuz, where our weights' bytes mean other values."""
        return self.platform == "cuda" and self.capability >= (8, 9)

    def __str__(self) -> str:
        fp8 = "FP8 tensor cores" if self.has_fp8_cores else "FP8 weights only"
        return f"{self.name}, {format_bytes(self.free_bytes)} free, {fp8}"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _cgroups(controller: str) -> list[Path]:
    """This process's control groups and their ancestors, in both versions. Any may set a limit."""
    folders = [CGROUP_ROOT, CGROUP_ROOT / controller]
    for line in _read(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, relative = CGROUP_ROOT / (controllers and controller), Path(path.lstrip("/"))
            folders += [root / group for group in (relative, *relative.parents)]
    return folders


def usable_threads() -> int:
    """One for each physical core that affinity and container quotas leave to us."""
    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        import psutil

        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups("cpu"):
        quota = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
        if len(quota) == 2 and all(number.isdigit() for number in quota):
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def available_memory() -> int:
    import psutil

    available = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # The group's page cache can be reclaimed, so only its anonymous memory counts as used.
            stats = dict(line.split()[:2] for line in _read(group / "memory.stat").splitlines())
            available = min(available, int(limit) - int(stats.get("anon") or stats.get("total_rss") or 0))
    return max(available, 0)


def peak_resident_bytes(pid: int) -> int | None:
    """Known for any process on Linux, and elsewhere only for this one."""
    if match := re.search(r"VmHWM:\s*(\d+) kB", _read(Path(f"/proc/{pid}/status"))):
        return int(match[1]) * 1024
    if pid != os.getpid():
        return None
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _visible(cards: list[tuple[str, Gpu]], selection: str | None) -> list[tuple[str, Gpu]]:
    """The (UUID, card) pairs that `selection` names by index or UUID prefix, in the order that it names them."""
    if selection is None:
        return cards
    chosen = []
    for entry in map(str.strip, selection.split(",")):
        matches = [card for at, card in enumerate(cards) if entry and (entry == str(at) or card[0].startswith(entry))]
        if not matches:  # CUDA stops reading at the first entry that is not a card
            break
        chosen.append(matches[0])
    return chosen


def _nvml_cards(with_slices: bool) -> Iterator[tuple[str, Gpu]]:
    import pynvml

    def describe(handle: object, card: object) -> tuple[str, Gpu]:
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            free, total = memory.free, memory.total
        except pynvml.NVMLError_NotSupported:  # it shares the processor's memory
            free = total = available_memory()
        name, driver = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlSystemGetDriverVersion()
        try:
            cuda = pynvml.nvmlSystemGetCudaDriverVersion() // 1000
        except pynvml.NVMLError:
            cuda = 0
        return pynvml.nvmlDeviceGetUUID(handle), Gpu(name, (major, minor), free, total, driver, driver_cuda=cuda)

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            yield from (describe(card, card) for card in cards)
            for card, index in itertools.product(cards if with_slices else [], range(_MOST_MIG_SLICES)):
                with suppress(pynvml.NVMLError):
                    yield describe(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index), card)
        finally:
            pynvml.nvmlShutdown()


def may_have_nvidia_driver() -> bool:
    """False where no driver can be loaded, which saves importing NVIDIA's library. /dev/dxg is WSL's."""
    if platform.system() == "Linux":
        return any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))
    return platform.system() != "Darwin"


def nvidia_gpus() -> list[Gpu]:
    if not may_have_nvidia_driver():
        return []
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [gpu for _, gpu in _visible(list(_nvml_cards("MIG-" in (selection or ""))), selection)]


def _amd_gpus() -> list[Gpu]:
    cards = []
    for node in sorted(SYSFS.glob("class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name)):
        facts = dict(line.partition(" ")[::2] for line in _read(node / "properties").splitlines())
        if version := int(facts.get("gfx_target_version", 0)):  # the CPU is a node too, with version 0
            major, minor, step = version // 10000, version // 100 % 100, version % 100
            device = SYSFS / f"class/drm/renderD{facts.get('drm_render_minor')}/device"
            total, used = (int(_read(device / f"mem_info_vram_{part}") or 0) for part in ("total", "used"))
            architecture = f"gfx{major}{minor:x}{step:x}"
            name = _read(device / "product_name") or f"AMD {architecture}"
            driver = _read(SYSFS / "module/amdgpu/version") or f"amdgpu of Linux {platform.release()}"
            uuid = f"GPU-{int(facts.get('unique_id', 0)):016x}"
            gpu = Gpu(name, (major, minor), total - used, total, driver, "rocm", architecture=architecture)
            cards.append((uuid, gpu))
    cards = _visible(cards, os.environ.get("ROCR_VISIBLE_DEVICES"))
    cards = _visible(cards, os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")))
    return [gpu for _, gpu in cards if gpu.total_bytes > _BUILT_IN_GRAPHICS_BYTES]


def _apple_gpus() -> list[Gpu]:
    if (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        return []
    import psutil

    total, driver = psutil.virtual_memory().total, f"macOS {platform.mac_ver()[0]}"
    return [Gpu("Apple GPU", (0, 0), available_memory(), total, driver, "mps")]


def gpus() -> list[Gpu]:
    """The cards that the drivers report, and that CUDA_VISIBLE_DEVICES and its like allow."""
    return nvidia_gpus() + _amd_gpus() + _apple_gpus()
