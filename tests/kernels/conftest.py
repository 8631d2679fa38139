import platform

import pytest

from llama_wizard.providers.reference.kernels.cpu import library
from support import emulator

VECTOR_WIDTHS = ["avx512", "avx2", "neon", "portable"]
OTHER_PRODUCTS = ["amx", "avx512-bf16", "avx512-vnni", "avx-vnni", "neon-i8mm", "neon-dotprod"]


@pytest.fixture(scope="session")
def arm_executable(tmp_path_factory):
    return emulator.build_for_arm(tmp_path_factory.mktemp("arm"))


@pytest.fixture(scope="session")
def software_x86(tmp_path_factory):
    return emulator.build_software_x86(tmp_path_factory.mktemp("x86"))


def _use(request, monkeypatch):
    """Runs the instruction set on this processor if it can, and emulates it otherwise."""
    name = request.param
    if name not in library.supported_isas():
        if name.startswith("neon") and platform.machine() == "x86_64":
            emulator.install_arm(monkeypatch, request.getfixturevalue("arm_executable"))
        elif name.startswith(("amx", "avx")) and "avx2" in library.supported_isas():
            emulator.install_software_x86(monkeypatch, request.getfixturevalue("software_x86"))
        else:
            pytest.skip(f"this processor has no {name}")
        monkeypatch.setattr(library, "supported_isas", lambda: [name])
    monkeypatch.setenv(library.ISA_VARIABLE, name)
    return name


@pytest.fixture(params=VECTOR_WIDTHS)
def isa(request, monkeypatch):
    """One instruction set of each vector width. The others differ from these only in their matrix products."""
    return _use(request, monkeypatch)


@pytest.fixture(params=VECTOR_WIDTHS + OTHER_PRODUCTS)
def any_isa(request, monkeypatch):
    return _use(request, monkeypatch)
