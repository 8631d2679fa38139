import importlib.util
import shlex
import sys
from types import SimpleNamespace

import pytest
import torch

from llama_wizard import installed_torch
from llama_wizard.hardware import Gpu
from llama_wizard.installation import torch_builds
from llama_wizard.providers.reference.planner.machines import bandwidth_of

GIB = 2**30


def nvidia(capability, driver, **more):
    return Gpu("Card", capability, 24 * GIB, 24 * GIB, driver, **more)


def amd(architecture, gibibytes):
    return Gpu("Card", (11, 0), gibibytes * GIB, gibibytes * GIB, "6.12", "rocm", architecture=architecture)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(version, cuda=None, hip=None):
        lines = [f"__version__ = {version!r}", f"cuda: Optional[str] = {cuda!r}", f"hip: Optional[str] = {hip!r}"]
        (tmp_path / "version.py").write_text("\n".join(lines))
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "__init__.py"))

    monkeypatch.delenv(torch_builds.INDEX_VARIABLE, raising=False)
    return write


def test_the_version_file_says_what_torch_itself_says():
    found = installed_torch.find()
    assert found.release == torch.__version__.partition("+")[0]
    assert (found.cuda and "{}.{}".format(*found.cuda)) == torch.version.cuda


@pytest.mark.parametrize(
    ("built", "gpu", "cause", "build"),
    [
        (("2.13.0+cpu",), nvidia((9, 0), "580.65"), "the CPU only", "cu130"),
        (("2.13.0+cpu",), amd("gfx1100", 24), "the CPU only", "rocm7.2"),
        (("2.13.0+cu130", "13.0"), amd("gfx942", 192), "NVIDIA cards", "rocm7.2"),
        (("2.13.0+rocm7.2", None, "7.2.5"), nvidia((8, 6), "550.54"), "AMD cards", "cu126"),
        (("2.13.0+cu130", "13.0"), nvidia((8, 6), "550.54"), "runs only CUDA 12", "cu126"),
        (("2.13.0+cu130", "13.0"), nvidia((12, 0), "575.57"), "runs only CUDA 12", "cu128"),
        (("2.13.0+cu130", "13.0"), nvidia((7, 0), "580.65"), "capability 7.0", "cu126"),
        (("2.13.0+cu126", "12.6"), nvidia((12, 0), "580.65"), "capability 12.0", "cu130"),
        (("2.13.0+cu140", "14.0"), nvidia((9, 0), "595.1", driver_cuda=13), "runs only CUDA 13", "cu130"),
    ],
)
def test_a_fault_comes_with_the_command_that_mends_it(install, built, gpu, cause, build):
    install(*built)
    said, fix = installed_torch.card_fault(gpu)
    python, *_, requirement, _, index = shlex.split(fix.split("`")[1])
    assert cause in said
    assert (python, requirement, index) == (sys.executable, "torch<=2.13.0", torch_builds.index_url(build))


@pytest.mark.parametrize(
    ("built", "gpu"),
    [
        (("2.13.0+cu130", "13.0"), nvidia((7, 5), "580.65")),
        (("2.13.0+cu132", "13.2"), nvidia((9, 0), "580.65")),
        (("2.13.0+cu126", "12.6"), nvidia((6, 1), "580.65")),
        (("2.13.0+cu130", "13.0"), nvidia((9, 0), "535.1", driver_cuda=13)),  # with NVIDIA's compatibility package
        (("2.13.0", "12.9"), nvidia((6, 1), "575.57")),  # another builder's torch may have kernels for old cards
        (("2.13.0+rocm7.2", None, "7.2.5"), amd("gfx1103", 4)),
        (("2.13.0",), Gpu("Apple GPU", (0, 0), GIB, platform="mps")),
    ],
)
def test_a_card_that_it_can_use_has_no_fault(install, built, gpu):
    install(*built)
    assert installed_torch.card_fault(gpu) is None


@pytest.mark.parametrize(
    ("gpu", "fix"),
    [(nvidia((8, 0), "470.2"), "Update the NVIDIA driver"), (amd("gfx1035", 8), "--device cpu")],
)
def test_where_no_build_would_help_none_is_recommended(install, gpu, fix):
    install("2.13.0+cu130", "13.0")
    assert fix in installed_torch.card_fault(gpu)[1]


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("NVIDIA A100-SXM4-80GB", 2039),
        ("NVIDIA A100 80GB PCIe", 1935),
        ("NVIDIA A100-SXM4-40GB", 1555),
        ("NVIDIA H100 NVL", 3938),
        ("NVIDIA RTX 6000 Ada Generation", 960),
        ("NVIDIA GeForce RTX 3060 Ti", None),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_a_variant_never_takes_its_base_cards_bandwidth(name, gigabytes):
    assert bandwidth_of(Gpu(name, (9, 0), 0)) == (gigabytes and gigabytes * 1e9)
