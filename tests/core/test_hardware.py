import os
import platform
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from llama_wizard import hardware

GIB = 2**30


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes the control groups of a machine with 16 cores and 64 GiB free."""
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    # No real CPU has these numbers, so none counts as another's sibling.
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(100_000, 100_016)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def write(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "800000 100000"}, 2),
        ("3:cpu,cpuacct:/app", {"cpu/app/cpu.cfs_quota_us": 400000, "cpu/app/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_threads_keep_within_affinity_and_quotas(cgroups, membership, files, threads):
    cgroups(membership, files)
    assert hardware.usable_threads() == threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="This system has no CPU affinity.")
def test_real_affinity_is_respected():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert hardware.usable_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/app", {"app/memory.max": 8 * GIB, "app/memory.stat": f"anon {GIB}\nfile {6 * GIB}"}, 7),
        ("0::/pod/app", {"pod/memory.max": 2 * GIB, "pod/app/memory.max": "max"}, 2),
        ("0::/", {"memory.max": GIB, "memory.stat": f"anon {2 * GIB}"}, 0),
        ("5:memory:/", {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.stat": f"total_rss {GIB}"}, 3),
        ("5:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_memory_keeps_within_limits_and_counts_page_cache_as_free(cgroups, membership, files, free):
    cgroups(membership, files)
    assert hardware.available_memory() == free * GIB


@pytest.fixture
def two_cards(monkeypatch):
    def mig_slice(card, index):
        if (card, index) != (1, 3):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return 2

    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMigDeviceHandleByIndex": mig_slice,
        "nvmlSystemGetDriverVersion": lambda: "580.65",
        "nvmlDeviceGetName": ["RTX 3090", "H100", "H100 MIG 1g.10gb"].__getitem__,
        "nvmlDeviceGetUUID": ["GPU-aaaa-1", "GPU-bbbb-2", "MIG-cccc-3"].__getitem__,
        "nvmlDeviceGetCudaComputeCapability": [(8, 6), (9, 0)].__getitem__,
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(free=[24, 80, 10][index] * GIB, total=80 * GIB),
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.setattr(platform, "system", lambda: "Windows")  # where no device node is looked for
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_cards_say_what_they_do_with_fp8(two_cards):
    assert [str(gpu) for gpu in hardware.nvidia_gpus()] == [
        "RTX 3090, 24.0 GiB free, FP8 weights only",
        "H100, 80.0 GiB free, FP8 tensor cores",
    ]
    assert hardware.gpus()[1] == hardware.Gpu("H100", (9, 0), 80 * GIB, 80 * GIB, "580.65", "cuda")


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        ("", []),
        ("-1", []),
        ("1", ["H100"]),
        ("1, 0", ["H100", "RTX 3090"]),
        ("GPU-bb", ["H100"]),
        ("MIG-cc", ["H100 MIG 1g.10gb"]),
        ("0,7,1", ["RTX 3090"]),
    ],
)
def test_only_visible_cards_count(two_cards, monkeypatch, visible, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.name for gpu in hardware.nvidia_gpus()] == names


def test_no_driver_means_no_cards(two_cards, monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert hardware.nvidia_gpus() == []


def test_amd_cards_are_read_from_sysfs(tmp_path, monkeypatch):
    nodes, drm = "class/kfd/kfd/topology/nodes", "class/drm/renderD"
    files = {f"{nodes}/0/properties": "cpu_cores_count 8\ngfx_target_version 0", "module/amdgpu/version": "6.12"}
    for node, version, gibibytes in [(2, 90402, 192), (10, 90010, 64), (11, 110003, 1)]:
        files[f"{nodes}/{node}/properties"] = f"gfx_target_version {version}\ndrm_render_minor {node}\nunique_id {node}"
        files[f"{drm}{node}/device/mem_info_vram_total"] = gibibytes * GIB
    files |= {f"{drm}2/device/product_name": "MI300X", f"{drm}2/device/mem_info_vram_used": 2 * GIB}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "SYSFS", tmp_path)
    monkeypatch.setattr(hardware, "nvidia_gpus", list)
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)

    first, second = hardware.gpus()
    assert first == hardware.Gpu("MI300X", (9, 4), 190 * GIB, 192 * GIB, "6.12", "rocm")
    assert (second.name, first.has_fp8_cores) == ("AMD gfx90a", False)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1,GPU-0000000000000002")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert hardware.gpus() == [first]


def test_apple_silicon_has_a_gpu_that_shares_memory(monkeypatch):
    monkeypatch.setattr(hardware, "nvidia_gpus", list)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert hardware.gpus()[-1].platform == "mps"
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert "mps" not in [gpu.platform for gpu in hardware.gpus()]
