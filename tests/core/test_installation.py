"""Choosing torch, refusing a system and explaining a failure. tests/packaging does these with real installers."""

import pytest

from llama_wizard import hardware
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.hardware import Gpu
from llama_wizard.installation import failures, torch_builds, torch_choice
from llama_wizard.installation.systems import System
from llama_wizard.installation.torch_choice import Target, TorchChoice

GIB = 2**30
PYPI = ["2.16.0", "2.14.1", "2.13.0"]
BUILDS = {
    "2.16.0": "cpu cu132 cu134 rocm7.14 rocm7.2",
    "2.14.1": "cpu cu126 cu130 cu132",
    "2.13.0": "cpu cu126 cu130 cu132 rocm7.1 rocm7.2 xpu",
}
PYTORCH = [f"{release}+{build}" for release, builds in BUILDS.items() for build in builds.split()]


def nvidia(capability, driver):
    return Gpu("Card", capability, 24 * GIB, 24 * GIB, driver)


def amd(architecture, gibibytes):
    return Gpu("Card", (11, 0), gibibytes * GIB, gibibytes * GIB, "6.12", "rocm", architecture=architecture)


@pytest.fixture
def choose(monkeypatch):
    def ask(release, gpus=(), wanted="auto", device="auto", own=PYPI, theirs=PYTORCH, system="linux"):
        monkeypatch.setattr(hardware, "gpus", lambda: list(gpus))
        monkeypatch.setattr(torch_choice, "offered_versions", lambda _, index=None: [*own, *(theirs if index else ())])
        return torch_choice.choose(release, wanted, torch_choice.cards_to_serve(device), Target(system))

    return ask


@pytest.mark.parametrize(
    ("release", "gpus", "device", "build"),
    [
        ("2.13.0", [], "auto", "cpu"),
        ("2.13.0", [], "cuda", "cu130"),
        ("2.13.0", [nvidia((9, 0), "580.65")], "cpu", "cpu"),
        ("2.13.0", [nvidia((9, 0), "580.65")], "auto", "cu130"),
        ("2.16.0", [nvidia((9, 0), "580.65")], "auto", "cu132"),
        ("2.13.0", [nvidia((8, 6), "550.54")], "auto", "cu126"),
        ("2.13.0", [nvidia((8, 6), "580.65"), nvidia((7, 0), "580.65")], "auto", "cu126"),
        ("2.13.0", [nvidia((3, 5), "470.25")], "auto", "cpu"),
        ("2.13.0", [amd("gfx1100", 24)], "auto", "rocm7.2"),
        ("2.16.0", [amd("gfx942", 192)], "auto", "rocm7.14"),
        ("2.13.0", [amd("gfx1103", 16)], "auto", "cpu"),
        ("2.13.0", [amd("gfx1034", 4)], "auto", "cpu"),
        ("2.13.0", [amd("gfx1151", 4)], "auto", "cpu"),
        ("2.13.0", [amd("gfx1036", 4), nvidia((8, 9), "580.65")], "auto", "cu130"),
    ],
)
def test_the_build_suits_the_cards_and_exists_for_the_release(choose, release, gpus, device, build):
    chosen = choose(release, gpus, device=device)
    assert (chosen.version, chosen.index, chosen.note) == (f"{release}+{build}", torch_builds.index_url(build), "")


def test_the_users_own_wheel_needs_no_other_index_and_macos_has_one_build(choose):
    assert choose("2.13.0", own=[*PYPI, "2.13.0+cpu"]) == TorchChoice("2.13.0", "cpu", "linux")
    on_mac = choose("2.13.0", wanted="cpu", system="darwin")
    assert on_mac.requirement == "torch==2.13.0" and on_mac.disk_bytes < choose("2.13.0", wanted="default").disk_bytes


def test_with_only_pypi_its_build_is_taken_and_its_size_is_said(choose):
    chosen = choose("2.13.0", theirs=[])
    assert (chosen.version, chosen.index_options) == ("2.13.0", []) and "can't be reached" in chosen.note
    assert "3.0 GiB" in chosen.announcement()
    assert choose("2.13.0", [amd("gfx1100", 24)], own=[*PYPI, "2.13.0+cpu"], theirs=[]).build == "cpu"
    assert choose("2.13.0", wanted="cu126", theirs=[]).build == "cu126"


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"gpus": [nvidia((8, 6), "550.54")]}, r"Update the NVIDIA driver, take torch 2\.14\.1 with"),
        ({"wanted": "cu126"}, "one of: auto, cpu, cu132, cu134"),
        ({"own": ["2.17.0"], "theirs": ["2.17.0+cpu"]}, "wheel of torch 2.16.0 for Python"),
    ],
)
def test_a_build_that_does_not_exist_is_never_asked_for(choose, question, message):
    with pytest.raises(MachineError, match=message):
        choose("2.16.0", **question)


@pytest.mark.parametrize("installed", ["2.13.0", "2.13.0+cu130", "2.12.0+rocm7.2", None])
def test_another_torch_than_the_chosen_one_is_caught(installed):
    with pytest.raises(UserError, match="was chosen, but"):
        TorchChoice("2.13.0", "rocm7.2").verify(installed)


def test_a_mirrors_address_may_hold_no_login(monkeypatch):
    monkeypatch.setenv(torch_builds.INDEX_VARIABLE, "https://mirror.example/whl/")
    assert torch_builds.index_url("cpu") == "https://mirror.example/whl/cpu"
    monkeypatch.setenv(torch_builds.INDEX_VARIABLE, "https://me:hush@mirror.example/whl")
    with pytest.raises(BadInputError, match="netrc") as caught:
        torch_builds.index_url("cpu")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("system", "message"),
    [
        (System("darwin", "x86_64", "14.5", "3.12"), "Intel Macs"),
        (System("darwin", "arm64", "13.6.9", "3.12"), "Update to macOS 14"),
        (System("linux", "x86_64", "2.28", "3.12"), "has glibc 2.28"),
        (System("linux", "aarch64", "", "3.12"), "Alpine"),
        (System("linux", "armv7l", "2.36", "3.12"), "64-bit"),
        (System("linux", "x86_64", "2.41", "3.15"), "Python 3.11 to 3.14"),
        (System("linux", "x86_64", "2.41", "3.13t"), "Python 3.13t"),
        (System("win32", "AMD64", "", "3.12"), "WSL 2"),
    ],
)
def test_a_system_without_wheels_is_refused_with_its_fix(system, message):
    with pytest.raises(MachineError, match=message):
        system.check()


def test_the_oldest_supported_systems_and_this_one_pass():
    for system in (System("darwin", "arm64", "14", "3.11"), System("linux", "aarch64", "2.31", "3.14")):
        system.check()
    System.running().check()


def conflict(demand):
    return (
        f"The conflict is caused by:\n    app 1.0 depends on numpy{demand}\n"
        "    The user requested (constraint) numpy==2.4.6\nERROR: ResolutionImpossible"
    )


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("Retrying after connection broken by 'X'\nOSError: [Errno 28] No space left on device", "disk is full"),
        ("error: command 'gcc' failed: No such file or directory\nFailed building wheel for x", "compiler"),
        ("#9 3.1 ERROR: No matching distribution found for nope", "no wheel of nope for"),
        ("connection broken by 'SSLError(CERTIFICATE_VERIFY_FAILED\nNo matching distribution found for a", "PIP_CERT"),
        ("Retrying after connection broken by 'X'\n" + conflict("<2"), "conflict"),
        *((conflict(demand), "conflict") for demand in ("<2.4,>=1", "==2.3.*", "~=2.3.0", "!=2.4.6", ">2.4.6")),
        *((conflict(demand), "no wheel of numpy==2.4.6") for demand in ("", ">=1.26", "==2.*", "~=2.1", "<=2.4.6")),
    ],
)
def test_a_failure_is_explained(output, cause):
    assert cause in failures.explain(output)


def test_an_unknown_failure_is_not_blamed_on_the_network():
    assert failures.explain("PermissionError: [Errno 13] Permission denied") is None
