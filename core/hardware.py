"""What this machine has, found without torch."""

import math
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llama_wizard.units import format_bytes

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    free_bytes: int

    def __str__(self) -> str:
        fp8 = "FP8 tensor cores" if has_fp8_cores(self.capability) else "FP8 weights only"
        return f"{self.name}, {format_bytes(self.free_bytes)} free, {fp8}"


def has_fp8_cores(capability: tuple[int, int]) -> bool:
    return capability >= (8, 9)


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


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def nvidia_gpus() -> list[Gpu]:
    """The cards that the driver reports and CUDA_VISIBLE_DEVICES allows."""
    if platform.system() == "Linux" and not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        return []
    import pynvml

    gpus: dict[tuple[str, str], Gpu] = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                card = pynvml.nvmlDeviceGetHandleByIndex(index)
                major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
                gpus[str(index), pynvml.nvmlDeviceGetUUID(card)] = Gpu(
                    pynvml.nvmlDeviceGetName(card), (major, minor), pynvml.nvmlDeviceGetMemoryInfo(card).free
                )
        finally:
            pynvml.nvmlShutdown()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return list(gpus.values())
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        matches = [gpu for (number, uuid), gpu in gpus.items() if entry and (entry == number or uuid.startswith(entry))]
        if not matches:  # CUDA stops reading at the first entry that is not a card
            break
        chosen.append(matches[0])
    return chosen
